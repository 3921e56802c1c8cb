"""One of two ranks: `two_ranks.py RANK FOLDER`. Each case trains as one process would."""

import copy
import datetime
import functools
import json
import os
import sys
import traceback
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nestvmap import Jagged, NestvmapError, explain, jagged, vmap
from nestvmap.batching import budget

RANK = int(sys.argv[1])
LENGTHS = (3, 2, 3), (2, 7, 4, 5)  # only the second rank splits


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        y = self.first(x).softmax(0) * self.scale
        return self.second(y if x.shape[0] < 4 else -y)


class Batched(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, xs):
        return vmap(self.block, split="allow", fallback="error")(xs)


def train(wrap, call=lambda model, xs: model(xs), tolerance=1e-5):
    torch.manual_seed(0)
    alone = Batched()
    own = copy.deepcopy(alone)
    model = wrap(own)
    for _ in range(3):  # DDP communicates again in its second forward
        data = [[torch.randn(n, 4) for n in lengths] for lengths in LENGTHS]
        (sum(alone.block(x).sin().sum() for xs in data for x in xs) / 2).backward()
        call(model, jagged(data[RANK]).requires_grad_()).sin().sum().backward()
        assert_close(gradients(own.block), gradients(alone.block), atol=tolerance, rtol=tolerance)
        own.zero_grad()
        alone.zero_grad()


def gradients(model):
    found = [p.grad for p in model.parameters()]
    return [g.full_tensor() if hasattr(g, "full_tensor") else g for g in found]


def shard(model, *inner, **options):
    for module in (*inner, model):
        fully_shard(module, mesh=MESH, **options)
    return model


def with_unused(model):
    model.unused = nn.Linear(2, 2)
    return DDP(model, find_unused_parameters=True)


def mapped(model, xs):
    return vmap(model, split="allow", fallback="error")(xs)


def in_the_loop(model, xs):
    return vmap(lambda x: model(x + x.data_ptr() * 0), fallback="allow")(xs)


def within_a_budget(model, xs):
    with mock.patch.object(budget, "bytes_for", lambda device: 64 if RANK else 1 << 20):
        report = explain(model)(xs)
    assert ("memory" in str(report)) == (RANK == 1), report
    return report.result


def in_one_pass(model, xs):
    report = explain(model)([x[:2] for x in xs])
    assert report.passes == 1, report
    report.result.sum().mul(0).backward()
    return mapped(model, xs)


def checkpoint_inside(model, xs):
    return mapped(lambda x: checkpoint(model, x, use_reentrant=False), xs)


def checkpoint_around(model, xs):
    return checkpoint(mapped, model, xs, use_reentrant=False)


def evaluated_first(model, xs):
    with torch.no_grad():
        mapped(model, xs)
    return mapped(model, xs)


def accumulated(model, xs):
    with model.no_sync():
        mapped(model, xs[:1]).sin().sum().backward()
    return mapped(model, xs[1:])


def in_two_calls(model, xs):
    if torch.__version__ < "2.14":  # there DDP's second forward spoils saved buffers, vmap or not
        model.broadcast_buffers = False
    return Jagged.cat([mapped(model, xs[:1]), mapped(model, xs[1:])])


def mixed_precision(inner):
    def call(model, xs):
        out = model(xs)
        assert out.dtype == torch.bfloat16
        return out.float()

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    train(lambda m: shard(m, *inner(m), mp_policy=policy), call, tolerance=0.1)


def moved():
    seen = []
    model = DDP(nn.Linear(2, 2))
    model.device_type, model.device_ids = "meta", [0]  # the constructor takes only accelerators
    model.module.forward = lambda inputs: seen.append(inputs["x"].device.type)
    with torch.no_grad():
        model({"x": jagged([[1.0], [2.0, 3.0]])})
    assert seen == ["meta"]


def moved_by_the_root():
    seen = []
    model = shard(nn.Linear(2, 2))
    model.forward = lambda x, y: seen.append((x.device.type, y.device.type)) or torch.ones(())
    with torch.no_grad():
        model(torch.ones(2), torch.ones(2))
        model._get_fsdp_state()._device = torch.device("meta")  # a mesh takes only real devices
        vmap(lambda x: model(x, y=x) + model(x, y=x))([torch.ones(2), torch.ones(3)])
    assert seen[1:] == [("meta", "meta")] * 4


def refused():
    xs = [torch.randn(n, 4) for n in LENGTHS[RANK]]
    with pytest.raises(NestvmapError, match="between two calls"):
        vmap(nn.SyncBatchNorm(4))(xs)
    model = DDP(Block())
    with pytest.raises(NestvmapError, match="backward outside"):
        vmap(lambda x: model(x).sum().backward(), fallback="allow", split="allow")(xs)
    with pytest.raises(NestvmapError, match="checkpoint inside the module"):
        checkpoint_inside(DDP(Block()), xs)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.short, self.long = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.short(x) if x.shape[0] < 4 else self.long(x)


def experts():
    """A rank needs a sharded layer that the other does not, or needs it sooner."""
    torch.manual_seed(0)
    alone = Experts()
    for lengths in (LENGTHS, ((2, 5), (5, 2))):
        data = [[torch.randn(n, 4) for n in own] for own in lengths]
        model = copy.deepcopy(alone)
        shard(model, model.short, model.long)
        with pytest.raises(NestvmapError, match="same sharded layers"):
            mapped(model, data[RANK])
    data = [[torch.randn(n, 4) for n in own] for own in LENGTHS]
    models = [DDP(copy.deepcopy(alone), find_unused_parameters=True), shard(copy.deepcopy(alone))]
    if hasattr(models[1], "set_reduce_scatter_unused_params"):
        models[1].set_reduce_scatter_unused_params(True)
    else:
        models.pop()
    (sum(alone(x).sum() for xs in data for x in xs) / 2).backward()
    for model in models:
        mapped(model, data[RANK]).sum().backward()
        assert_close(gradients(model), gradients(alone))


def one_rank_raises():
    model = Block()
    shard(model, model.first, model.second)
    xs = [torch.randn(n, 4 + RANK) for n in LENGTHS[RANK]]
    with pytest.raises(NestvmapError, match="cannot take" if RANK else "has raised"):
        vmap(model, fallback="allow")(xs)


def replicated(model):
    return DDP(model.block)


def sharded(model):
    return shard(model.block, model.block.first)


CASES = {
    "ddp": lambda: train(DDP),
    "ddp with unused parameters": lambda: train(with_unused),
    "ddp inside, static": lambda: train(lambda m: DDP(m.block, static_graph=True), mapped),
    "ddp inside, unused": lambda: train(
        lambda m: DDP(m.block, find_unused_parameters=True), mapped
    ),
    "ddp inside, accumulated": lambda: train(replicated, accumulated),
    "fsdp": lambda: train(shard),
    "fsdp layers inside": lambda: train(lambda m: shard(m, m.block.first, m.block.second)),
    "fsdp group inside": lambda: train(lambda m: shard(m, [m.block.first, m.block.second])),
    "mixed precision": lambda: mixed_precision(lambda m: ()),
    "mixed precision inside": lambda: mixed_precision(lambda m: (m.block.second,)),
    "device_ids": moved,
    "fsdp moves inputs": moved_by_the_root,
    "sharded, checkpoint_inside": lambda: train(sharded, checkpoint_inside),
    "refused": refused,
    "experts": experts,
    "one rank raises": one_rank_raises,
} | {
    f"{wrap.__name__}, {call.__name__}": functools.partial(train, wrap, call)
    for wrap in (replicated, sharded)
    for call in (
        mapped, in_the_loop, within_a_budget, checkpoint_around, evaluated_first,
        in_two_calls, in_one_pass,
    )
}  # fmt: skip

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    limit = datetime.timedelta(seconds=30)
    dist.init_process_group("gloo", f"file://{sys.argv[2]}/store", limit, 2, RANK)
    MESH, outcomes = dist.init_device_mesh("cpu", (2,)), {}
    for name, case in CASES.items():
        try:
            outcomes[name] = case()
        except Exception:
            outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))
    dist.destroy_process_group()
