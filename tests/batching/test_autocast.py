"""Under autocast, every op gives the loop's dtypes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import NON_EMPTY, OTHER, batch, check
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import nestvmap
from nestvmap.batching import autocast
from nestvmap.batching.registry import RULES, name_of
from nestvmap.batching.signals import Decline

SEVERAL = (2, 3, 5, 4, 4, 9, 2)
BFLOAT16 = {"rtol": 2e-2, "atol": 2e-2}  # also for float32 results that come from bfloat16 ones


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_products_and_their_neighbours(dtype):
    w = torch.randn(3, 3, dtype=torch.promote_types(dtype, torch.float32), requires_grad=True)

    def f(x, y, own):
        u = x[:, 0]
        return (
            F.linear(x, w, w[0]),
            F.linear(x, own, w[0]),
            x @ y.T,
            x.mv(y[0]),
            u.dot(u),
            torch.einsum("nc,mc->nm", x, y),
            torch.einsum("nc,nc->nc", x, x),
            torch.tensordot(x, x),
            torch.inner(x, y),
            torch.cdist(x, y),
            F.scaled_dot_product_attention(x, y, y),
            F.layer_norm(x, (3,)),
            F.mse_loss(x, x * 2),
            F.pad(x.T, (1, 1), "reflect"),
            x.prod(0),
            x.sum(0),
        )

    operands = [batch(n, 3, dtype=dtype) for n in (SEVERAL, OTHER, 3)]
    with torch.autocast("cpu"):
        check(f, *operands, gradients=False, **BFLOAT16)
        assert torch.is_autocast_enabled("cpu")


def test_autocast_opened_inside_the_function_with_gradients():
    layer = nn.MultiheadAttention(4, 2)

    def f(x):
        with torch.autocast("cpu"):
            out, weights = layer(x, x, x)
        return out, weights, x @ x.T

    check(f, batch(SEVERAL, 4), rtol=5e-2, atol=1e-1)


@pytest.mark.parametrize("rows", [SEVERAL, 4])
def test_ops_that_cast_inside_keep_their_dtypes(rows):
    gru = nn.GRU(3, 3)
    with torch.autocast("cpu"):
        f = lambda x: (gru(x), torch.cov(x.T), torch.linalg.matrix_power(x[:2, :2], 2))
        check(f, batch(rows, 3), fallback="allow", gradients=False, **BFLOAT16)


def test_in_place_ops_are_not_cast():
    w = torch.randn(3, 3)
    with torch.autocast("cpu"):
        check(lambda x: x.clone().addmm_(x, w), batch(NON_EMPTY, 3))


def test_autocast_survives_an_error():
    with torch.autocast("cpu"):
        with pytest.raises(nestvmap.RaggedShapeError):
            nestvmap.vmap(lambda x: x @ x)(batch(NON_EMPTY, 3))
        assert torch.is_autocast_enabled("cpu")


class CompareWithTables(TorchFunctionMode):
    """Runs each op that has a rule twice: under autocast, and after the casts from the tables."""

    def __init__(self):
        self.compared, self.wrong = set(), {}

    def __torch_function__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        in_place = op.__name__.endswith("_") and not op.__name__.endswith("__")
        if op in RULES and not in_place and dtypes((args, kwargs)):
            try:
                got = dtypes(autocast.run_rule(op, op, args, kwargs or {}))
            except (Decline, RuntimeError):  # either leaves the call to the fallback
                return out
            self.compared.add(op)
            if got != dtypes(out):
                self.wrong[name_of(op)] = got, dtypes(out)
        return out


def dtypes(tree):
    return [t.dtype for t in tree_leaves(tree) if isinstance(t, torch.Tensor)]


def compare_on_opinfo(device, lower, convert):
    mode, before = CompareWithTables(), torch.get_autocast_dtype(device)
    torch.set_autocast_dtype(device, lower)
    for info in op_db:
        if torch.float32 not in info.supported_dtypes("cpu"):
            continue
        samples = list(
            itertools.islice(info.sample_inputs_func(info, "cpu", torch.float32, False), 3)
        )
        for sample, dtype in itertools.product(samples[-1:], (torch.float32, lower)):
            # torch.autocast would refuse a device that the machine does not have.
            torch.set_autocast_enabled(device, True)
            try:
                convert(info.op, (sample.input, sample.args, sample.kwargs), dtype, mode)
            except (RuntimeError, TypeError, AssertionError, ValueError, ImportError):
                continue  # torch has no kernel for this dtype or device
            finally:
                torch.set_autocast_enabled(device, False)
                torch.clear_autocast_cache()
    torch.set_autocast_dtype(device, before)
    assert not mode.wrong
    assert len(mode.compared) > 300


@pytest.mark.filterwarnings("ignore")
def test_the_cpu_table():
    def call(op, sample, dtype, mode):
        cast = lambda t: t.to(dtype) if t.dtype == torch.float32 else t
        first, args, kwargs = tree_map_only(torch.Tensor, cast, sample)
        with mode:
            op(first, *args, **kwargs)

    compare_on_opinfo("cpu", torch.bfloat16, call)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need that build")
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_the_table_of_a_gpu(device):
    def call(op, sample, dtype, mode):
        def fake(t):
            wanted = dtype if t.dtype == torch.float32 else t.dtype
            return torch.empty(t.shape, dtype=wanted, device=device)

        with FakeTensorMode(allow_non_fake_inputs=True):
            first, args, kwargs = tree_map_only(torch.Tensor, fake, sample)
            with mode:
                op(first, *args, **kwargs)

    compare_on_opinfo(device, torch.float16, call)
