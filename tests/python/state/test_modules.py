"""A module that keeps state gives the loop's results, and is left as the loop leaves it."""

import copy
import types

import pytest
import torch
import transformers
from support import NON_EMPTY, batch, check
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close

import nestvmap
from nestvmap import explain, vmap
from nestvmap.batching.tensor import is_batched


class Growing(nn.Module):
    n = 0

    def forward(self, x):
        if x.shape[0] > self.n:
            self.n = x.shape[0]
            self.register_buffer("cos", (torch.arange(self.n) / self.n).cos())
        return x * self.cos[: x.shape[0], None]


class LastMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def forward(self, x):
        if "mask" not in self.cache or self.cache["mask"][0] != x.shape:
            self.cache["mask"] = x.shape, torch.ones(x.shape[0], x.shape[0]).tril()
        return self.cache["mask"][1] @ x


class ByLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = {}

    def forward(self, x):
        return x * self.tables.setdefault(x.shape[0], torch.arange(x.shape[0])[:, None])


class FirstExampleSetsTheScale(nn.Module):
    ready = False

    def forward(self, x):
        if not self.ready:
            self.ready, self.scale = True, torch.zeros(2)
            self.scale += x.abs().mean(0)
        return x / self.scale


class BuildsALayer(nn.Module):
    ready, scale = False, 1.0

    def forward(self, x):
        if not self.ready:
            self.ready, self.extra, self.scale = True, nn.Linear(2, 2), 2.0
        return x * self.scale


class Counts(nn.Module):
    calls = total = 0

    def forward(self, x):
        self.calls, self.total = self.calls + 1, self.total + x.shape[0]
        return x * self.calls + self.total


class Records(nn.Module):
    last = None

    def forward(self, x):
        self.last = x.softmax(0)
        return self.last * 2


def state(module):
    return {name: x for name, x in vars(module).items() if name[0] != "_"} | module._buffers


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize(
    "kind", [Growing, LastMask, ByLength, FirstExampleSetsTheScale, BuildsALayer, Counts, Records]
)
def test_call_after_call(kind, chunk_size):
    module, twin = kind(), kind()
    g = vmap(module, randomness="different", fallback="allow", split="allow", chunk_size=chunk_size)
    for lengths in ((3, 5, 2, 5, 4), (2, 9, 1, 7), (4, 1, 4)):
        xs = batch(lengths, 2)
        assert_close(list(g(xs)), [twin(x) for x in xs])
        assert_close(state(module), state(twin))
    assert_close(module(xs[0]), twin(xs[0]))


@pytest.mark.parametrize(
    "kind", [Growing, FirstExampleSetsTheScale, Records, lambda: nn.LazyLinear(3)]
)
def test_set_up_costs_one_pass_and_no_warning(kind):
    module, xs = kind(), batch((9, 3, 1), 2)
    passes = [explain(module, fallback="error", split="error")(xs).passes for _ in range(2)]
    assert passes[0] <= 2 and passes[1] == 1
    assert_close(list(vmap(module)(xs)), [module(x) for x in xs])


def test_a_lazy_batch_norm():
    check(nn.LazyBatchNorm1d().eval(), batch(NON_EMPTY, 2))
    norm = nn.LazyBatchNorm1d().eval()
    assert vmap(norm)(batch(NON_EMPTY, 2)).shape[2] == norm.num_features == 2


def test_an_error_leaves_no_per_example_value_behind():
    module = Growing()
    with pytest.raises(IndexError):
        vmap(lambda x: module(x)[2])(batch((3, 1), 2))
    assert module.n == 3 and type(module.cos) is torch.Tensor


def test_a_module_that_is_moved_to_where_it_is():
    layer = nn.LSTM(2, 3)
    check(lambda x: layer.to(x.device, torch.float32)(x)[0], batch(NON_EMPTY, 2))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make", [lambda: nn.GRU(2, 2), lambda: nn.utils.weight_norm(nn.Linear(2, 2))]
)
def test_modules_that_rebind_their_weights_stay_in_one_pass(make):
    module = make()
    weights = {name: w.detach() for name, w in module.named_parameters()}
    f = lambda x: grad(lambda w: functional_call(module, w, x)[0].sum())(weights)
    for _ in range(2):
        report = explain(f)(batch(NON_EMPTY, 2))
        assert report.passes == 1 and all(event.kind != "loop" for event in report.events)


def test_a_pass_that_is_taken_back_leaves_no_swapped_weight_or_removed_hook():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls = self.calls + 1
            self.seen = self.seen + 1
            return super().forward(x)

    module = Counting(2, 2)
    module.calls, own = 0, module.weight
    module.register_buffer("seen", seen := torch.zeros(()))

    def f(x):
        handle = module.register_forward_hook(lambda *args: args[2] * 2)
        y = functional_call(module, {"weight": x[:1].expand(2, 2), "seen": x.sum()}, x)
        handle.remove()
        if is_batched(x):
            raise ValueError("only when batched")
        return y

    vmap(f, fallback="allow")(batch(NON_EMPTY, 2))
    assert module.weight is own and module.seen is seen and not module._forward_hooks
    assert module.calls == len(NON_EMPTY)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("big_bird", {}),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}},
        ),
    ],
)
def test_fresh_library_models(kind, options):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 30}
    sizes |= {"intermediate_size": 16, "max_position_embeddings": 8 if options else 16}
    config = transformers.AutoConfig.for_model(kind, **sizes, **options)
    model = transformers.AutoModel.from_config(config).eval()
    twin, ids = copy.deepcopy(model), [torch.arange(n) + 3 for n in (3, 12, 10, 5)]
    g = vmap(lambda x: model(x[None])[0], randomness="different", fallback="allow", split="allow")
    assert_close(list(g(ids)), [twin(x[None])[0] for x in ids])
    assert_close(model(ids[2][None])[0], twin(ids[2][None])[0])


def in_a_dict(self, x):
    self.table["n"] = self.table.get("n", 0) + 4 * bool(x.shape[0] > self.table.get("n", 0))
    return x * self.table["n"]


def in_an_object(self, x):
    self.options.step += 1
    return x * self.options.step


def in_a_branch(self, x):
    nestvmap.cond(x.shape[0] > 3, lambda: self.items.append(1), lambda: None)
    return x * len(self.items)


def by_deleting(self, x):
    scale = getattr(self, "first", 1)
    vars(self).pop("first", None)
    return x * scale


def in_a_module_list(self, x):
    while x.shape[0] > len(self.layers):
        self.layers.append(nn.Identity())
    return x * len(self.layers)


def by_a_hook(self, x):
    self.child.register_forward_hook(lambda *args: args[2] + 1)
    return self.child(x)


def half_run(self, x):
    handle = self.child.register_forward_hook(lambda *args: args[2] * 2)
    self.items.append(1)
    y = self.child(x) * len(self.items)
    if is_batched(x):
        raise ValueError("only when batched")
    handle.remove()
    return y * self.items.pop()


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize(
    "f", [in_a_dict, in_an_object, in_a_branch, by_deleting, in_a_module_list, by_a_hook, half_run]
)
def test_state_that_changes_without_an_assignment(f, chunk_size):
    module = nn.Module()
    module.table, module.items, module.options = {}, [], types.SimpleNamespace(step=0)
    module.first, module.layers, module.child = 2, nn.ModuleList(), nn.Identity()
    twin = copy.deepcopy(module)
    g = vmap(lambda x: f(module, x), fallback="allow", split="allow", chunk_size=chunk_size)
    for lengths in ((3, 5, 2, 5, 4), (6, 2, 9, 3)):
        xs = batch(lengths, 2)
        assert_close(list(g(xs)), [f(twin, x) for x in xs])
    assert_close(f(module, xs[0]), f(twin, xs[0]))
