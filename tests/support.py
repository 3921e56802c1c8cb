"""Ragged batches for the rule tests, and the check that every rule must pass."""

import torch

from nestvmap.testing import assert_matches_loop

# An empty example first and last, length 1, equal lengths, and one long outlier.
LENGTHS = (0, 3, 1, 4, 4, 23, 0)
NON_EMPTY = (2, 3, 1, 4, 4, 23, 1)
OTHER = (2, 5, 1, 1, 4, 3, 6)


def batch(*dims, dtype=torch.float32):
    """Examples of this shape, where a tuple gives a dim's size in each example."""
    count = next((len(d) for d in dims if isinstance(d, tuple)), len(LENGTHS))
    shapes = [[d[i] if isinstance(d, tuple) else d for d in dims] for i in range(count)]
    if dtype == torch.bool:
        return [torch.rand(shape) < 0.5 for shape in shapes]
    if dtype.is_floating_point or dtype.is_complex:
        return [torch.randn(shape, dtype=dtype) for shape in shapes]
    return [torch.randint(0, 5, shape, dtype=dtype) for shape in shapes]


def check(f, *args, **options):
    """Values and gradients match the loop, in one pass and without the fallback."""
    assert_matches_loop(f, *args, **{"fallback": "error", "split": "error", **options})
