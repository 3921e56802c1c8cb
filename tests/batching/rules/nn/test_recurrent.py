import pytest
import torch
from support import LENGTHS, NON_EMPTY, OTHER, batch, check
from torch import nn
from torch.func import functional_call

import nestvmap

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
LAYERS = {
    "tanh": lambda **options: nn.RNN(3, 4, **options),
    "relu": lambda **options: nn.RNN(3, 4, nonlinearity="relu", bias=False, **options),
    "gru": lambda **options: nn.GRU(3, 4, 2, bidirectional=True, **options),
    "lstm": lambda **options: nn.LSTM(3, 4, 2, bidirectional=True, **options),
    "projected": lambda **options: nn.LSTM(3, 4, proj_size=2, bias=False, **options),
}
STEPS = (2, 3, 1, 4, 4, 7, 1)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("shape", "batch_first"),
    [
        ((STEPS, 3), False),
        ((STEPS, 2, 3), False),
        ((OTHER, STEPS, 3), True),
        ((4, OTHER, 3), False),
        ((2, 4, 3), True),
    ],
)
def test_layers(name, shape, batch_first):
    layer = LAYERS[name](batch_first=batch_first)

    def f(x):
        out, state = layer(x)
        return out, layer(x.cos(), state)

    check(f, batch(*shape))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("shape", [(STEPS, 3), (3, 2, 3)])
def test_weights_of_each_example(name, shape):
    layer = LAYERS[name]()
    weights = {key: torch.randn(len(STEPS), *p.shape) / 3 for key, p in layer.named_parameters()}
    check(lambda w, x: functional_call(layer, w, x), weights, batch(*shape))


def test_gradients_of_each_example():
    layer = LAYERS["gru"]()
    weights = {key: p.detach() for key, p in layer.named_parameters()}
    grad = torch.func.grad(lambda w, x: functional_call(layer, w, x)[0].sum())
    check(lambda x: grad(weights, x), batch(STEPS, 3), gradients=False)


def test_transforms_around_the_call():
    layer, xs, scale = LAYERS["gru"](), batch(STEPS, 3), torch.tensor(0.5)

    def f(scale, x):
        return layer(x * scale)[0].sum()

    def derivatives(loss):
        return torch.func.grad(torch.func.grad(loss))(scale), torch.func.jvp(
            loss, (scale,), (scale,)
        )

    batched = nestvmap.vmap(f, (None, 0), fallback="error")
    got = derivatives(lambda s: batched(s, xs).sum())
    torch.testing.assert_close(got, derivatives(lambda s: sum(f(s, x) for x in xs)))


@pytest.mark.parametrize("own_weights", [False, True])
def test_dropout_acts_between_layers(own_weights):
    layer = nn.GRU(3, 4, 2, dropout=1.0)  # the one rate at which the draws do not matter
    weights = {key: torch.randn(len(STEPS), *p.shape) for key, p in layer.named_parameters()}

    def f(w, x):
        return functional_call(layer, w if own_weights else {}, x)

    check(f, weights, batch(STEPS, 3), randomness="different")


def test_a_shared_input_with_a_state_for_each_example():
    layer, x = nn.GRU(3, 4), torch.randn(5, 3)
    check(lambda h: layer(x, h), batch(1, 4))


def test_a_nan_stays_in_its_example():
    xs = batch(NON_EMPTY, 3)
    xs[1][0] = torch.nan
    check(LAYERS["lstm"]().requires_grad_(False), xs)


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("shape", [(3,), (2, 3), (LENGTHS, 3)])
def test_cells(kind, shape):
    cell = kind(3, 4)
    weights = {key: torch.randn(len(LENGTHS), *p.shape) for key, p in cell.named_parameters()}
    check(lambda w, x: functional_call(cell, w, (x, cell(x, cell(x)))), weights, batch(*shape))


def test_an_empty_sequence_raises():
    with pytest.raises(RuntimeError, match="sequence length"):
        nestvmap.vmap(nn.GRU(3, 4))(batch(LENGTHS, 3))


@pytest.mark.parametrize("name", LAYERS)
def test_long_sequences_run_in_stages(name):
    layer = LAYERS[name]()
    check(layer, batch((30, 2, 11, 12, 13, 30, 3, 41), 3))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_the_op_with_weights_of_each_example(bidirectional):
    layer = nn.LSTM(3, 4, 2, bidirectional=bidirectional, proj_size=2)
    weights = [torch.randn(len(STEPS), *p.shape) / 3 for p in layer.parameters()]

    def f(x, *own):
        state = [x.new_zeros(2 + 2 * bidirectional, 1, width) for width in (2, 4)]
        return torch.lstm(x, state, own, True, 2, 0.0, True, bidirectional, False)

    check(f, batch(STEPS, 1, 3), *weights)


def test_the_backward_pass_is_linear_in_the_steps():
    layer = nn.GRU(3, 4)

    def allocated(steps):
        out = nestvmap.vmap(lambda x: layer(x)[0].sum())(batch((steps, steps // 2, 1), 3))
        with torch.profiler.profile(profile_memory=True) as profile:
            out.sum().backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert allocated(80) < 5 * allocated(20)
