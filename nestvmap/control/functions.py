"""`autograd.Function` inside the function. It is written for one example, and never sees more.

One that declares `generate_vmap_rule` runs batched: its forward is ordinary code in the pass, and
its backward is a vmap call of its own. Any other is called once for each example.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nestvmap import fallback
from nestvmap._compat import _torch
from nestvmap.batching.layout import batched
from nestvmap.batching.memory import alias, policy
from nestvmap.batching.number import Number
from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.registry import Op
from nestvmap.batching.signals import Rerun
from nestvmap.batching.state import Fact
from nestvmap.batching.tensor import BatchedNested, is_batched, map_operands, operands, packed_of
from nestvmap.batching.traits import traits_of
from nestvmap.control.autograd import holding, holds_examples, layout_of, repacked
from nestvmap.control.inner import Inner
from nestvmap.interpreter.run import Run
from nestvmap.nested import Jagged, Partition
from nestvmap.nested.layout import rearrange
from nestvmap.report import user_line


def sets_up_separately(cls: Any) -> bool:
    """Whether its `forward` takes no context."""
    return cls.setup_context is not torch.autograd.Function.setup_context


def apply(run: Run, cls: Any, stock: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`cls.apply(*args, **kwargs)`, where `stock` is torch's own."""
    declared = cls.generate_vmap_rule and sets_up_separately(cls)
    if not (kwargs or _torch.forward_mode_active()) and (declared or not run.apply(_matters, args)):
        return _batched(run, cls, args)
    others = [x for x in (*args, *kwargs.values()) if not operands((x,), [])]
    if holds_examples(cls.forward, cls.backward, others):
        run.leave_batch(Rerun(LoopOnly.OWN_BACKWARD, f"{cls.__name__}.apply"))
    out = run.apply(_for_each, f"{cls.__name__}.apply", stock, (args, kwargs))
    if not run.plain:
        return out
    args, kwargs = map_operands(run.real, (args, kwargs))
    return stock(*args, **kwargs)


def _matters(run: Run, args: Any) -> bool:
    """Whether the examples differ in this call, or will in its backward."""
    found = operands(args, [])
    return run.plain or any(
        is_batched(run.own(x)) or (x.requires_grad and torch.is_grad_enabled()) for x in found
    )


def _for_each(run: Run, name: str, stock: Any, call: Any) -> Any:
    if run.plain:
        return None
    run.check_context(True)
    call, drawn, viewed = map_operands(run.own, call), torch.get_rng_state(), set()
    tensors = [x for x in operands(call, []) if not isinstance(x, Number)]
    for x in tensors:
        if not is_batched(x):
            run.ledger.shared.add(x)

    def on_copies(*args: Any, **kwargs: Any) -> Any:
        """A forward may write to memory that it did not make, which only the loop can follow."""
        originals = iter(tensors)
        args, kwargs = map_operands(lambda x: _copy(x, next(originals)), (args, kwargs))
        copies = operands((args, kwargs), [])
        with run.pause(), _torch.with_torch_function(), _OwnWritesOnly() as watch:
            out = stock(*args, **kwargs)
        if watch.diverted:
            run.abort(Rerun(LoopOnly.OWN_BACKWARD, name, may_fail=True))
        results = [_torch.storage_of(y) for y in operands((out,), [])]
        for x, copy in zip(tensors, copies):
            if type(x) is BatchedNested and _torch.was_written(copy):
                run.abort(Rerun(LoopOnly.OWN_BACKWARD, name))
            viewed.update([id(x)] * (_torch.storage_of(copy) in results))
        return out

    on_copies.__name__ = name
    out = fallback.unbind_compute_rebind(
        run, on_copies, call, draws=run.randomness == "different", alone=True
    )
    if run.randomness != "different" and not drawn.equal(torch.get_rng_state()):
        run.note(Fact.DREW)
        run.abort(Rerun(LoopOnly.OWN_BACKWARD, name, may_fail=True))
    for y in operands((out,), []):
        for x in tensors:
            if id(x) in viewed and type(y) is BatchedNested:
                alias.memory_of(run, y).entangle(alias.memory_of(run, x))
    run.note(Fact.PINNED)
    run.recorder.fell_back(name, "it does not declare generate_vmap_rule", user_line())
    return out


class _OwnWritesOnly(TorchFunctionMode):
    """Sends a write to a copy, unless an op under this mode has made its target."""

    diverted = False

    def __torch_function__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        foreign = {id(t) for t in traits_of(op).targets(*call) if not policy.is_new(self, t)}
        if foreign:
            self.diverted = True
            call = map_operands(lambda t: t.detach().clone() if id(t) in foreign else t, call)
        out = op(*call[0], **call[1])
        policy.mark_new(self, out, operands(call, []))
        return out


def _copy(example: Tensor, original: Tensor) -> Tensor:
    recorded = torch.is_grad_enabled()  # an inference tensor would not count its writes
    with torch.inference_mode(False), torch.set_grad_enabled(recorded):
        return example.clone() if type(original) is BatchedNested else example


class Context:
    """What a batched Function gets as `ctx`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._constant: list[int] = []
        self._materialize, self._writes = True, False

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Forward mode never runs batched."""

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant += map(id, tensors)

    def set_materialize_grads(self, value: bool) -> None:
        self._materialize = value

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._writes = True


def _batched(run: Run, cls: Any, args: tuple[Any, ...]) -> Any:
    ctx = Context(tuple(isinstance(x, Tensor) and x.requires_grad for x in args))
    with torch.no_grad():
        if sets_up_separately(cls):
            out = cls.forward(*args)
            cls.setup_context(ctx, _with_defaults(cls.forward, args), out)
        else:
            out = cls.forward(ctx, *args)
    if not (torch.is_grad_enabled() and any(ctx.needs_input_grad)):
        return out
    results = run.apply(_attach, cls, ctx, args, out if isinstance(out, tuple) else (out,))
    return tuple(results) if isinstance(out, tuple) else results[0]


def _with_defaults(forward: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    bound = inspect.signature(forward).bind(*args)
    bound.apply_defaults()
    return bound.args


@dataclass
class _Slot:
    """Stands in the context for a tensor or a per-example number."""

    place: int
    layout: Any = None  # of a per-example tensor
    result: int | None = None  # which of the results it is
    numbers: list[Any] | None = None


class _Shape(tuple[Any, ...]):
    """A `torch.Size` that may hold slots."""


def _replaced(x: Any, f: Callable[[Any], Any], shape: type) -> Any:
    if isinstance(x, (Tensor, Number, _Slot)):
        return f(x)
    if type(x) in (tuple, list, torch.Size, _Shape):
        kind = type(x) if type(x) in (tuple, list) else shape
        return kind([_replaced(part, f, shape) for part in x])
    return {key: _replaced(part, f, shape) for key, part in x.items()} if type(x) is dict else x


def _attach(run: Run, cls: Any, ctx: Context, args: Any, results: Any) -> Any:
    """The results of a forward that ran without gradients, with the user's backward behind them."""
    needs_loop = Rerun(LoopOnly.OWN_BACKWARD, f"{cls.__name__}.apply", spoils=True)
    if run.plain:
        run.spoil(needs_loop)
        return results
    run.check_context(True)
    inputs = [batched(run.own(x)) for x, need in zip(args, ctx.needs_input_grad) if need]
    tensors = [y for y in results if isinstance(y, Tensor)]
    outputs = [batched(run.own(y)) for y in tensors]
    if isinstance(run, Inner) and _may_be_unmapped(run, args):
        run.abort(needs_loop)
    slots: list[_Slot] = []
    saved: list[Tensor | None] = []

    def keep(given: Any) -> _Slot:
        x, slot = run.own(given), _Slot(len(slots))
        slot.result = next((k for k, y in enumerate(tensors) if y is given), None)
        if any(given is argument for argument in args):
            slot.result = None
        if isinstance(x, Number):
            slot.numbers = x.values.tolist()
        elif slot.result is not None or type(x) is BatchedNested:
            slot.layout = layout_of(x if slot.result is None else outputs[slot.result])
        slots.append(slot)
        saved.append(packed_of(x) if slot.numbers is None and slot.result is None else None)
        return slot

    state = _replaced(vars(ctx), keep, _Shape)
    if ctx._writes or holds_examples(cls.backward, state):
        run.abort(needs_loop)
    layouts = [layout_of(y) for y in outputs]
    backward = _Backward(
        cls, run.guard.vmap, state, slots, [layout_of(x) for x in inputs], layouts,
        [isinstance(y, Tensor) for y in results], [id(y) in ctx._constant for y in tensors],
    )  # fmt: skip
    values = [y.packed.detach() for y in outputs]
    buffers = _Attach.apply(backward, *values, *[x.packed for x in inputs], *saved)
    attached = [y.like(buffer) for y, buffer in zip(outputs, buffers)]
    for new, old in zip(attached, outputs):  # the forward may have returned its argument
        alias.attach(new, old, None)
    run.note(Fact.PINNED)
    remaining = iter(attached)
    return [next(remaining) if isinstance(y, Tensor) else y for y in results]


def _may_be_unmapped(run: Inner, args: Any) -> bool:
    """Whether a dense vmap of torch's might call backward once, on the sum over its slices."""
    shared = not any(is_batched(run.own(x)) for x in operands(args, []))
    around = [inner for inner in run.lineage() if type(inner) is Inner and inner.maps]
    return any(shared or Fact.USES_OUTER in inner.seen for inner in around)


@dataclass(eq=False)
class _Backward:
    """All that the backward pass needs, and no value of the pass."""

    cls: Any
    vmap: Callable[..., Any]
    state: dict[str, Any]
    slots: list[_Slot]
    inputs: list[Any]  # the layouts of those that need gradients
    outputs: list[Any]
    are_tensors: list[bool]  # for each result
    constant: list[bool]  # for each of those that are

    def __call__(self, saved: Any, grads: Any) -> list[Tensor | None]:
        shared = {
            s.place: x for s, x in zip(self.slots, saved) if s.layout is None and not s.numbers
        }
        kept = {
            s.place: s.numbers or holding(s.layout, x)
            for s, x in zip(self.slots, saved)
            if s.place not in shared
        }
        given = {
            k: holding(y, g) for k, (y, g) in enumerate(zip(self.outputs, grads)) if g is not None
        }
        if not given:
            return [None] * len(self.inputs)
        needs, returned = self.state["needs_input_grad"], set[int]()
        some = next(g for g in grads if g is not None)
        zeros = [holding(x, some.new_zeros(()).expand(_packed_shape(x))) for x in self.inputs]

        def one_example(kept: dict[int, Any], given: dict[int, Any], zeros: Any) -> list[Any]:
            ctx, values, places = Context(needs), shared | kept, iter(range(len(self.outputs)))
            vars(ctx).update(_replaced(self.state, lambda slot: values[slot.place], torch.Size))
            grads = [
                given.get(next(places)) if is_tensor else None for is_tensor in self.are_tensors
            ]
            out = self.cls.backward(ctx, *grads)
            out = [g for g, need in zip(out if isinstance(out, tuple) else (out,), needs) if need]
            returned.update(k for k, g in enumerate(out) if g is not None)
            return [zeros[k] if g is None else g for k, g in enumerate(out)]  # others may have one

        found = self.vmap(one_example, kept, given, dict(enumerate(zeros)))
        return [_buffer(x, found[k]) if k in returned else None for k, x in enumerate(self.inputs)]


def _packed_shape(layout: Any) -> torch.Size:
    return (layout._packed if isinstance(layout, Jagged) else layout).shape


def _buffer(layout: Any, grads: Tensor | Jagged) -> Tensor:
    """Gradients laid out as their input is. Like torch, sums those that were broadcast."""
    if isinstance(grads, Tensor) and isinstance(layout, Tensor) and layout.shape == grads.shape:
        return grads
    if isinstance(grads, Jagged) and isinstance(layout, Jagged) and _alike(layout, grads):
        return rearrange(grads._parts, layout._axes)[0]
    shapes = [example.shape for example in layout.unbind()]
    return repacked(layout, [g.sum_to_size(shape) for g, shape in zip(grads.unbind(), shapes)])


def _alike(a: Any, b: Any) -> bool:
    ragged = [(m, n) for m, n in zip(a._dims, b._dims) if isinstance(m, Partition)]
    return a.shape == b.shape and all(m.equals(n) for m, n in ragged)


class _Attach(torch.autograd.Function):
    """Takes the results, the inputs that need gradients, and a tensor or None for each slot."""

    @staticmethod
    def forward(backward: _Backward, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([y.clone() for y in tensors[: len(backward.outputs)]])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        backward = ctx.user = inputs[0]
        saved = zip(backward.slots, inputs[1 + len(output) + len(backward.inputs) :])
        ctx.save_for_backward(*[x if s.result is None else output[s.result] for s, x in saved])
        ctx.mark_non_differentiable(*[y for y, flag in zip(output, backward.constant) if flag])
        ctx.set_materialize_grads(backward.state["_materialize"])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        found = ctx.user(ctx.saved_tensors, grads)
        return *(None,) * (1 + len(grads)), *found, *(None,) * len(ctx.user.slots)
