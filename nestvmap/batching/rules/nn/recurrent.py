"""RNN, GRU and LSTM: the sequences of all examples become one packed sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.layout import batched, reorder, to_fixed, to_ragged
from nestvmap.batching.registry import Op, family
from nestvmap.batching.signals import Decline
from nestvmap.batching.size import Size, require_same
from nestvmap.batching.tensor import BatchedNested, is_batched
from nestvmap.batching.toolkit.checks import require_nonempty
from nestvmap.batching.toolkit.dims import shape_of


def _advance(kind: str, seen: Tensor, recalled: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """The next state, from the projections of the input and of the hidden state."""
    if kind == "lstm":
        admit, keep, new, show = (seen + recalled).unflatten(-1, (4, -1)).unbind(-2)
        memory = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        return [show.sigmoid() * memory.tanh(), memory]
    if kind == "gru":
        a, b = (t.unflatten(-1, (3, -1)).unbind(-2) for t in (seen, recalled))
        new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
        return [new + (a[1] + b[1]).sigmoid() * (state[0] - new)]
    return [(seen + recalled).tanh() if kind == "rnn_tanh" else (seen + recalled).relu()]


def cell(op: Op) -> Op:
    kind = op.__name__.removesuffix("_cell")

    def apply(
        input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
    ) -> Any:
        state = list(hx) if kind == "lstm" else [hx]
        (count, _), (gates, width) = shape_of(input), shape_of(w_hh)
        for have, want in zip(shape_of(w_ih), (gates, shape_of(input)[1]), strict=True):
            require_same(have, want)
        require_same(gates, width * {"lstm": 4, "gru": 3}.get(kind, 1))
        for t in state:
            for have, want in zip(shape_of(t), (count, width), strict=True):
                require_same(have, want)
        if any(map(is_batched, (w_ih, w_hh, b_ih, b_hh))):
            out = _advance(kind, F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
        else:
            rows = [to_fixed(to_ragged(batched(t), 0), [1]) for t in (input, *state)]
            x, *packed = (t.packed for t in rows)
            result = op(x, packed if kind == "lstm" else packed[0], w_ih, w_hh, b_ih, b_hh)
            out = [
                to_fixed(rows[0].like(t), [] if type(count) is Size else [0])
                for t in (result if kind == "lstm" else [result])
            ]
        return tuple(out) if kind == "lstm" else out[0]

    return apply


class Schedule:
    """The order of a packed sequence: by time step, then from the longest sequence down."""

    def __init__(self, x: BatchedNested) -> None:
        """`x` is (sequences, steps, features), with its rows in that order."""
        device, lines = x.device, x.grid.segments(1, x.run.host)
        with _torch.lasting():  # torch reads `batch_sizes` directly, so it must not be wrapped
            order = lines.host.argsort(descending=True, stable=True)
            self.batch_sizes = lines.host.bincount().flip(0).cumsum(0).flip(0)[1:].contiguous()
            rank, firsts = order.argsort(), self.batch_sizes.cumsum(0) - self.batch_sizes
            self.order, self.rank, firsts = (t.to(device) for t in (order, rank, firsts))
            # Where each row of `x` is in the packed sequence, and the inverse.
            self.place = firsts[lines.positions(device)] + self.rank[lines.owners(device)]
            rows = torch.arange(self.place.shape[0], device=device)
            self.row = torch.empty_like(rows).scatter_(0, self.place, rows)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for the first sequences. An operand with one more dim has one for each."""
    n = x.shape[0]
    out = x @ weight.T if weight.ndim == 2 else (weight[:n] @ x.unsqueeze(2)).squeeze(2)
    return out if bias is None else out + (bias if bias.ndim == 1 else bias[:n])


def _sweep(
    kind: str, seen: Sequence[Tensor], start: Sequence[Tensor], weights: Sequence[Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """One direction of one layer: the outputs and the last state."""
    w_hh, b_hh, w_hr = weights
    state, outputs = list(start), []
    for step in seen:
        n = step.shape[0]
        active = [t[:n] for t in state]
        new = _advance(kind, step, _project(active[0], w_hh, b_hh), active)
        if w_hr is not None:
            new[0] = _project(new[0], w_hr)
        state = [torch.cat([a, b[n:]]) for a, b in zip(new, state)]
        outputs.append(new[0])
    return outputs, state


def _step_by_step(
    kind: str,
    x: BatchedNested,
    schedule: Schedule,
    state: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    directions: int,
    dropout: float,
) -> list[Tensor]:
    """What torch's op returns for the packed sequence, from ops that every transform knows."""
    owners = x.grid.outer(1).owners(x.device)[schedule.order]
    each, sizes, lasts = len(params) // (num_layers * directions), schedule.batch_sizes.tolist(), []
    for layer in range(num_layers):
        halves = []
        for direction in range(directions):
            k = layer * directions + direction
            w_ih, w_hh, *rest = params[k * each : (k + 1) * each]
            b_ih, b_hh, w_hr = [*([] if has_biases else [None, None]), *rest, None][:3]
            weights = [
                to_fixed(w, range(w.ndim)).packed[owners] if type(w) is BatchedNested else w
                for w in (w_hh, b_hh, w_hr)
            ]
            seen = reorder(batched(F.linear(x, w_ih, b_ih)), (0, 1)).packed[schedule.row]
            way = -1 if direction else 1
            outputs, last = _sweep(kind, seen.split(sizes)[::way], [t[k] for t in state], weights)
            halves.append(torch.cat(outputs[::way]))
            lasts.append(last)
        out = torch.cat(halves, 1)
        x = x.like(F.dropout(out[schedule.place], dropout, layer + 1 < num_layers))
    return [out, *map(torch.stack, zip(*lasts))]


def recurrent(op: Op) -> Op:
    kind = op.__name__

    def apply(
        input: Tensor,
        hx: Any,
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        if type(has_biases) is not bool or input.ndim != 3:
            raise Decline("the input is a packed sequence already")
        x = batched(input) if batch_first else batched(batched(input).transpose(0, 1))
        count, steps, _ = x.dims
        require_nonempty([steps])
        x = to_ragged(to_fixed(x, [2]), 0)
        starts = [to_fixed(batched(t), [0, 2]) for t in (hx if kind == "lstm" else [hx])]
        starts = [to_ragged(t, 1, x.dims[0]) for t in starts]
        state = [t.packed.transpose(0, 1) for t in starts]  # (layers, all sequences, width)
        options = (params, has_biases, num_layers, dropout, train, bidirectional)
        own_weights = any(map(is_batched, params))

        if type(steps) is not Size and not own_weights:
            state = [t.contiguous() for t in state]
            packed, *lasts = op(x.packed, state if kind == "lstm" else state[0], *options, True)
            out = x.like(packed)
        else:
            if x.run.traced:
                raise Decline("a graph cannot take a different number of steps for each example")
            x = reorder(to_ragged(x, 1), (0, 1))
            schedule = Schedule(x)
            state = [t.index_select(1, schedule.order) for t in state]
            if not own_weights and not _torch.open_transforms():  # torch.func lacks packed RNNs
                data, first = x.packed.index_select(0, schedule.row), state[0]
                results = op(
                    data, schedule.batch_sizes, state if kind == "lstm" else first, *options
                )
            else:
                layers = (has_biases, num_layers, 1 + bidirectional, dropout if train else 0.0)
                results = _step_by_step(kind, x, schedule, state, params, *layers)
            out = x.like(results[0].index_select(0, schedule.place))
            out = to_fixed(out, [] if type(steps) is Size else [1])
            lasts = [t.index_select(1, schedule.rank) for t in results[1:]]

        fixed = type(count) is not Size
        out = to_fixed(out, [0] if fixed else [])
        ends = [
            to_fixed(start.like(last.transpose(0, 1)), [1] if fixed else [])
            for start, last in zip(starts, lasts)
        ]
        return (out if batch_first else out.transpose(0, 1), *ends)

    return apply


family(cell, "torch.lstm_cell torch.gru_cell torch.rnn_tanh_cell torch.rnn_relu_cell")
family(recurrent, "torch.lstm torch.gru torch.rnn_tanh torch.rnn_relu")
