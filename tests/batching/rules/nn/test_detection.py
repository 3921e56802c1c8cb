import subprocess
import sys

import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, batch, check

ops = pytest.importorskip("torchvision.ops")


def boxes(counts, dtype=torch.float32):
    corners = [torch.rand(n, 2, 2, dtype=dtype) * 4 for n in counts]
    return [c.cumsum(1).flatten(1) for c in corners]


@pytest.mark.parametrize("counts", [LENGTHS, (5, 5, 5)])
def test_nms(counts):
    def f(b, scores):
        tied = scores.round()
        return ops.nms(b, scores, 0.2), torch.ops.torchvision.nms.default(b, tied, 0.1)

    check(f, boxes(counts), batch(counts), gradients=False)


@pytest.mark.parametrize("counts", [LENGTHS * 2, (6,) * 9])
@pytest.mark.parametrize("odd", [None, "chain", "on the threshold", "nan"])
def test_nms_of_many_examples(counts, odd):
    """A device does these together, unless an example is odd."""
    given, scores = boxes(counts), [x.round() for x in batch(counts)]
    if odd is not None:
        steps = torch.arange(90.0)[:, None] * torch.tensor([1.0, 0, 1, 0])
        width = {"chain": 2.0, "on the threshold": 1.5, "nan": torch.nan}[odd]
        given[1], scores[1] = steps + torch.tensor([0, 0, width, 1]), -steps[:, 0]
    check(lambda b, s: ops.nms(b, s, 0.2), given, scores, gradients=False)


def test_batched_nms():
    given = boxes(NON_EMPTY), batch(NON_EMPTY), batch(NON_EMPTY, dtype=torch.int64)
    check(lambda b, s, kinds: ops.batched_nms(b, s, kinds, 0.1), *given, gradients=False)


@pytest.mark.parametrize("counts", [LENGTHS, (3,) * 7])
@pytest.mark.parametrize("shape", [(2, 3, 6, 7), (2, 3, OTHER, NON_EMPTY)])
@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align(counts, shape, aligned):
    shared = torch.randn(2, 3, 6, 7)

    def f(images, b):
        listed = [b.detach(), b.detach() / 2]
        return [ops.roi_align(x, listed, (2, 3), 0.8, aligned=aligned) for x in (images, shared)]

    check(f, batch(*shape), boxes(counts))


def test_roi_align_with_shared_boxes():
    rois = boxes([4])
    check(lambda x: ops.roi_align(x, rois, 2), batch(1, 3, 6, 7))


def test_torchvision_is_not_imported():
    code = "import sys, nestvmap; assert 'torchvision' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
