"""The container in a training step: with vmap, and across processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from nested.batches import assert_same_gradients, sequences
from torch import distributed, nn
from torch.utils.data import DataLoader

from nestvmap import Jagged, jagged, vmap
from nestvmap.data import TokenBudgetSampler, collate

STRICT = {"fallback": "error", "split": "error"}


def attend(x):
    heads = x.transpose(0, 1)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(0, 1)


def test_narrow_then_attention_then_backward():
    xs = sequences([4, 3, 1, 0, 9, 2], 8, requires_grad=True)
    batch = jagged([xs[0] * torch.nan, *xs[1:]]).narrow(0, 1, 4).view(-1, -1, 2, 4)
    out = vmap(attend, **STRICT)(batch)
    expected = [attend(x.view(-1, 2, 4)) for x in xs[1:5]]
    torch.testing.assert_close(list(out), expected)
    assert_same_gradients(out.unbind(), expected, xs[1:])


def test_batches_built_separately_combine():
    xs, values = sequences([2, 0, 3], 4), torch.randn(6, 4, dtype=torch.float64)
    other = Jagged.from_offsets(values, [1, 3, 3, 6])
    out = vmap(torch.add, **STRICT)(jagged(xs), other)
    torch.testing.assert_close(list(out), [x + y for x, y in zip(xs, other)])


def test_no_python_runs_per_example():
    def calls(count):
        offsets, values, events = torch.arange(count + 1) * 2, torch.ones(2 * count, 3), []
        offsets[1] = 1
        sys.setprofile(lambda *event: events.append(None))
        try:
            batch = Jagged.from_offsets(values, offsets)
            vmap(lambda x: x.mean(0), **STRICT)(batch), batch[5], batch[5:], batch[offsets[:9]]
        finally:
            sys.setprofile(None)
        return len(events)

    # The first call compiles the kernels, and a garbage collection may run others' callbacks.
    fewer, more = (min(calls(count) for _ in range(3)) for count in (20_000, 40_000))
    assert more - fewer < 200


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 1)

    def one(self, ids):
        return self.head(attend(self.embed(ids).view(-1, 2, 4)).flatten(1).mean(0)).square().sum()

    def forward(self, batch):
        return vmap(self.one, **STRICT)(batch).sum()


def setting():
    torch.manual_seed(0)
    return Model().double(), [torch.randint(20, (n,)) for n in (3, 9, 1, 4, 4, 7, 2, 6, 5)]


def train(rank, folder):
    """Saves this rank's gradients, summed over an epoch."""
    store = distributed.FileStore(f"{folder}/store", 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model, data = setting()
    sampler = TokenBudgetSampler([len(x) for x in data], 12)
    parallel = nn.parallel.DistributedDataParallel(model)
    for batch in DataLoader(data, batch_sampler=sampler, collate_fn=lambda xs: collate(xs, 1)):
        (2 * parallel(batch)).backward()  # the ranks' gradients are averaged
    torch.save([p.grad for p in model.parameters()], f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_available(), reason="this torch has no torch.distributed")
def test_two_ranks_match_one_process(tmp_path):
    tests = Path(__file__).parents[1]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent)]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    code = "from nested.test_training import train; train({}, {!r})"
    ranks = [
        subprocess.Popen([sys.executable, "-c", code.format(rank, str(tmp_path))], env=env)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    model, data = setting()
    expected = torch.autograd.grad(sum(map(model.one, data)), list(model.parameters()))
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), list(expected))
