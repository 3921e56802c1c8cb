"""Ragged batches for the rule tests, and the check that every rule must pass."""

import logging

import torch

import nestvmap
from nestvmap.testing import assert_matches_loop
from nestvmap.testing.oracle import assert_same_as_loop

# An empty example first and last, length 1, equal lengths, and one long outlier.
LENGTHS = (0, 3, 1, 4, 4, 23, 0)
NON_EMPTY = (2, 3, 1, 4, 4, 23, 1)
OTHER = (2, 5, 1, 1, 4, 3, 6)


@torch.library.custom_op("nestvmap_tests::unruled", mutates_args=())
def unruled(x: torch.Tensor) -> torch.Tensor:
    """An op with no batching rule, in nestvmap or in torch."""
    return x.flip(0)


unruled.register_fake(torch.empty_like)
unruled.register_autograd(lambda ctx, grad: grad.flip(0))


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


def check_compiled(f, *args, in_dims=0, backend="aot_eager", **options):
    """One graph gives the loop's values and gradients. Lists are packed outside it."""
    torch._dynamo.reset()
    compiled = torch.compile(nestvmap.vmap(f, in_dims, **options), fullgraph=True, backend=backend)
    dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args)

    def pack(argument, dim):
        if dim is None or not isinstance(argument, list):
            return argument
        alike = len({x.shape for x in argument}) == 1
        return torch.stack(argument) if alike else nestvmap.jagged(argument)

    with torch._functorch.config.patch(donated_buffer=False):  # the oracle retains the graph
        assert_same_as_loop(lambda *given: compiled(*map(pack, given, dims)), f, args, in_dims)


class Probe(logging.Logger):
    """Notes what passes and examples do. Like any log, it is no state that vmap follows."""

    __module__ = "logging"

    def __init__(self, then=None):
        self.seen, self.then = [], then

    def __call__(self, x=None):
        self.seen.append(x)
        if self.then is not None:
            self.then()
