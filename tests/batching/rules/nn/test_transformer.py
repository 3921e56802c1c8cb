import pytest
import torch
from support import NON_EMPTY, OTHER, batch, check
from torch import nn

import nestvmap


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("layout", ["unbatched", "batch first", "batch second"])
def test_multihead_attention(layout, need_weights):
    layer = nn.MultiheadAttention(4, 2, batch_first=layout == "batch first")

    def stacked(x, dim=int(layout == "batch second")):
        return x if layout == "unbatched" else torch.stack([x, x.flip(0)], dim)

    def f(x, y):
        n, m = x.shape[0], y.shape[0]
        q, k = stacked(x), stacked(y)
        padding = stacked(torch.arange(m) % 3 == 1, 0)
        future = torch.ones(n, n, dtype=torch.bool).triu(1)
        calls = [
            layer(q, q, q, need_weights=need_weights),
            layer(q, q, q, None, need_weights, future, is_causal=True),
            layer(q, k, k, padding, need_weights, average_attn_weights=False),
            layer(q, k, k * 2, padding.float(), need_weights, x @ y.T),
        ]
        return [t for call in calls for t in call if t is not None]

    check(f, batch(NON_EMPTY, 4), batch(OTHER, 4))


def test_multihead_attention_with_every_option():
    layer = nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True, kdim=3, vdim=2)
    queries = torch.randn(3, 4, requires_grad=True)

    def f(q, k, v, bias):
        return layer(q, k, v, attn_mask=bias), layer(queries, k, v)

    check(f, batch(NON_EMPTY, 4), batch(OTHER, 3), batch(OTHER, 2), batch(2, NON_EMPTY, OTHER))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_encoder_with_padding(training, gradients):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).train(training)

    def f(x):
        at = torch.arange(x.shape[0])[None]
        return [encoder(x[None], src_key_padding_mask=padding) for padding in (at > 2, at == 2)]

    with torch.set_grad_enabled(gradients):
        fused = not (training or gradients)
        check(f, batch(OTHER, 4), gradients=gradients, fallback="allow" if fused else "error")
    assert not encoder.layers[-1]._forward_hooks


class Doubled(nn.TransformerEncoderLayer):
    def forward(self, src, **options):
        return super().forward(src, **options) * 2


def padded_after_three(encoder):
    return lambda x: encoder(x[None], src_key_padding_mask=torch.arange(x.shape[0])[None] > 2)


@pytest.mark.parametrize("repeated", [False, True])
@torch.no_grad()
def test_the_final_norm_sees_zeros_for_padded_tokens(repeated):
    layer, norm = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.LayerNorm(4)
    encoder = nn.TransformerEncoder(layer, 2, norm).eval()
    norm.bias.normal_()
    if repeated:
        encoder.layers[1] = encoder.layers[0]
    f = padded_after_three(encoder)
    check(
        lambda x: (f(x), encoder.layers[-1](x[None])),
        batch(OTHER, 4),
        gradients=False,
        fallback="allow",
    )


@torch.no_grad()
def test_a_subclass_of_the_layer_with_padding():
    encoder = nn.TransformerEncoder(Doubled(4, 2, 8, batch_first=True), 2).eval()
    check(padded_after_three(encoder), batch(OTHER, 4), gradients=False, fallback="allow")


@torch.no_grad()
def test_an_interrupted_call_leaves_the_model_as_it_was(monkeypatch):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()

    def interrupt(x):
        raise KeyboardInterrupt

    monkeypatch.setattr(encoder.layers[0].linear1, "forward", interrupt)
    with pytest.raises(KeyboardInterrupt):
        nestvmap.vmap(padded_after_three(encoder))(batch(OTHER, 4))
    assert not any(module._forward_hooks for module in encoder.modules())


def test_training_with_dropout():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5)
    x = torch.randn(5, 4)
    f = nestvmap.vmap(layer, randomness="different", fallback="error", split="error")
    out = f([x, x, x[:2]])
    assert [len(y) for y in out] == [5, 5, 2]
    assert not torch.equal(out[0], out[1])
    out.values()[:, 0].sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())
