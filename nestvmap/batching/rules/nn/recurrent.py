"""RNN, GRU and LSTM: the sequences of all examples become one packed sequence.

On the CPU, torch's packed op has a backward pass that is quadratic in the steps, and no fused
kernel. So time is cut into stages, each of which is either short or dense.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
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
from nestvmap.batching.toolkit.noise import dropped, seeded
from nestvmap.kernels.thresholds import note_calls
from nestvmap.kernels.transfer import upload

SHORT_STAGE = 8  # the most steps that torch's packed op gets at once on the CPU

# From rows of a packed sequence, their batch sizes and a state, to the outputs and the next state.
Stage = Callable[[Tensor, list[int], list[Tensor]], Sequence[Tensor]]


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
        self.lines = lines
        with _torch.lasting():  # torch reads `batch_sizes` directly, so it must not be wrapped
            order = lines.host.argsort(descending=True, stable=True)
            self.batch_sizes = lines.host.bincount().flip(0).cumsum(0).flip(0)[1:].contiguous()
            rank, firsts = order.argsort(), self.batch_sizes.cumsum(0) - self.batch_sizes
            self.order, self.rank, firsts = (upload(t, device) for t in (order, rank, firsts))
            # Where each row of `x` is in the packed sequence, and the inverse.
            self.place = firsts[lines.positions(device)] + self.rank[lines.owners(device)]
            rows = torch.arange(self.place.shape[0], device=device)
            self.row = torch.empty_like(rows).scatter_(0, self.place, rows)

    @functools.cached_property
    def mirror(self) -> Tensor:
        """The order of rows that reverses every sequence. It is its own inverse."""
        lines, device = self.lines, self.place.device
        lasts = lines.offsets(device)[1:] - 1
        with _torch.lasting():
            return self.place[lasts[lines.owners(device)] - lines.positions(device)][self.row]

    def stages(self, short: int) -> list[list[int]]:
        """The batch sizes, cut into runs of one size. Those that fit in `short` steps merge."""
        stages: list[list[int]] = []
        for _, equal in itertools.groupby(self.batch_sizes.tolist()):
            sizes = list(equal)
            if stages and len(stages[-1]) + len(sizes) <= short:
                stages[-1] += sizes
            else:
                stages.append(sizes)
        return stages


def _sweep(stage: Stage, data: Tensor, stages: list[list[int]], state: list[Tensor]) -> list[Any]:
    """One direction of one layer: the outputs, then the last state of every sequence."""
    outputs, finished = [], []
    later = [sizes[0] for sizes in stages[1:]] + [0]
    for rows, sizes, left in zip(data.split_with_sizes([*map(sum, stages)]), stages, later):
        out, *ends = stage(rows, sizes, state)
        state, done = map(list, zip(*[t.split_with_sizes([left, sizes[0] - left]) for t in ends]))
        outputs.append(out)
        finished.append(done)
    return [torch.cat(outputs), *map(torch.cat, zip(*reversed(finished)))]


def _torch_stage(op: Op, weights: Sequence[Tensor], has_biases: bool, train: bool) -> Stage:
    options = (weights, has_biases, 1, 0.0, train, False)

    def stage(rows: Tensor, sizes: list[int], state: list[Tensor]) -> list[Tensor]:
        hx = [t[None] for t in state] if len(state) > 1 else state[0][None]
        if sizes[0] == sizes[-1]:
            out, *ends = op(rows.unflatten(0, (len(sizes), sizes[0])), hx, *options, False)
            out = out.flatten(0, 1)
        else:
            out, *ends = op(rows, torch.tensor(sizes, device="cpu"), hx, *options)
        return [out, *(t.squeeze(0) for t in ends)]

    return stage


def _project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. An operand with one more dim has one for each sequence."""
    out = x @ weight.T if weight.ndim == 2 else (weight @ x.unsqueeze(2)).squeeze(2)
    return out if bias is None else out + bias


def _stepwise_stage(kind: str, weights: Sequence[Any], owners: Tensor) -> Stage:
    """A stage of one batch size, on projected inputs, from ops that every transform knows."""
    own = [type(w) is BatchedNested for w in weights]
    held = [to_fixed(w, range(w.ndim)).packed[owners] if o else w for w, o in zip(weights, own)]

    def stage(rows: Tensor, sizes: list[int], state: list[Tensor]) -> list[Tensor]:
        held[:] = [w[: sizes[0]] if o else w for w, o in zip(held, own)]
        (w_hh, b_hh, w_hr), outputs = held, []
        for seen in rows.split_with_sizes(sizes):
            state = _advance(kind, seen, _project(state[0], w_hh, b_hh), state)
            if w_hr is not None:
                state[0] = _project(state[0], w_hr)
            outputs.append(state[0])
        return [torch.cat(outputs), *state]

    return stage


def _in_stages(
    op: Op,
    x: BatchedNested,
    schedule: Schedule,
    state: Sequence[Tensor],
    stepwise: bool,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Tensor]:
    """What torch's op returns for the packed sequence."""
    directions, stages = 1 + bidirectional, schedule.stages(0 if stepwise else SHORT_STAGE)
    each, lasts = len(params) // (num_layers * directions), []
    data = x.packed.index_select(0, schedule.row)
    note_calls(len(stages))
    for layer in range(num_layers):
        halves = []
        for backwards in range(directions):
            k = layer * directions + backwards
            weights, rows = params[k * each : (k + 1) * each], data
            if stepwise:
                w_ih, w_hh, *rest = weights
                b_ih, b_hh, w_hr = [*([] if has_biases else [None, None]), *rest, None][:3]
                seen = F.linear(x.like(data[schedule.place]) if layer else x, w_ih, b_ih)
                rows = reorder(batched(seen), (0, 1)).packed[schedule.row]
                owners = x.grid.outer(1).owners(x.device)[schedule.order]
                stage = _stepwise_stage(op.__name__, (w_hh, b_hh, w_hr), owners)
            else:
                stage = _torch_stage(op, weights, has_biases, train)
            rows = rows.index_select(0, schedule.mirror) if backwards else rows
            out, *last = _sweep(stage, rows, stages, [t[k] for t in state])
            halves.append(out.index_select(0, schedule.mirror) if backwards else out)
            lasts.append(last)
        data = torch.cat(halves, 1) if bidirectional else out
        if dropout and train and layer + 1 < num_layers:
            data = dropped(x.like(data[schedule.place]), dropout).packed[schedule.row]
    return [data, *map(torch.stack, zip(*lasts))]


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
        drops = dropout and train and num_layers > 1 and not x.run.traced
        # On an accelerator the layers stay fused, and draw for the whole pass at once.
        fused = seeded(op, x.device) if drops else op

        if type(steps) is not Size and not (own_weights or (drops and x.packed.is_cpu)):
            state = [t.contiguous() for t in state]
            packed, *lasts = fused(x.packed, state if kind == "lstm" else state[0], *options, True)
            out = x.like(packed)
        else:
            if x.run.traced:
                raise Decline("a graph cannot take a different number of steps for each example")
            x = reorder(to_ragged(x, 1), (0, 1))
            schedule = Schedule(x)
            state = [t.index_select(1, schedule.order) for t in state]
            stepwise = own_weights or bool(_torch.open_transforms())  # torch.func lacks these ops
            if stepwise or x.packed.is_cpu:
                results = _in_stages(op, x, schedule, state, stepwise, *options)
            else:
                data, first = x.packed.index_select(0, schedule.row), state[0]
                results = fused(
                    data, schedule.batch_sizes, state if kind == "lstm" else first, *options
                )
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
