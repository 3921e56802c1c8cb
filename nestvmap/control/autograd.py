"""`requires_grad_`, `torch.autograd.grad` and hooks on per-example tensors.

Examples never meet, so the gradient for a packed buffer holds each example's own gradient. That is
not so for a shared tensor, whose gradient would be their sum: there the loop takes over.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import BackwardHook

from nestvmap._compat import _autograd, _torch
from nestvmap.batching.layout import batched, expand
from nestvmap.batching.memory import alias
from nestvmap.batching.narrowing import was_narrowed
from nestvmap.batching.reasons import Divergence, LoopOnly
from nestvmap.batching.registry import resolve
from nestvmap.batching.signals import Rerun
from nestvmap.batching.size import same
from nestvmap.batching.state import Fact
from nestvmap.batching.tensor import BatchedNested, is_batched, to_batch
from nestvmap.control.inner import Inner
from nestvmap.interpreter.run import REWRITES, Run
from nestvmap.nested import Jagged, pack
from nestvmap.nested.layout import rearrange
from nestvmap.python.state.reach import reachable
from nestvmap.report import user_line

Layout = Tensor | Jagged  # a batch that stands only for its shapes


def layout_of(x: BatchedNested) -> Layout:
    """How `x.packed` holds the examples, for use after the pass. It keeps no buffer alive."""
    with _torch.lasting():
        empty = torch.empty((), dtype=x.dtype, device="meta").expand(x.packed.shape)
    return to_batch(x)._with(empty) if x.axes else empty  # type: ignore[union-attr]


def holding(layout: Layout, packed: Tensor) -> Tensor | Jagged:
    return layout._with(packed) if isinstance(layout, Jagged) else packed


def repacked(layout: Layout, examples: Sequence[Tensor]) -> Tensor:
    """The buffer that holds these examples as `layout` does."""
    if not isinstance(layout, Jagged):
        return torch.stack(list(examples))
    batch: Any = pack(list(examples), "the gradients", layout.ragged_dims)
    return rearrange(batch._parts, layout._axes)[0]


def holds_examples(*functions: Any) -> bool:
    """Whether these close over per-example values, which mean nothing in a backward pass."""
    return any(map(is_batched, reachable(functions)))


def _own(run: Run, x: Any) -> Any:
    return x if run.plain or not isinstance(x, Tensor) else run.own(x)


def _leaf(run: Run, x: Any, requires_grad: bool) -> bool:
    if run.plain or type(x := _own(run, x)) is not BatchedNested:
        return False
    run.check_context(True)
    uneven = Fact.UNEVEN in run.seen and run.context.outermost
    if not requires_grad or (x.packed.requires_grad and not uneven):
        return x.packed.requires_grad == requires_grad  # otherwise only the loop knows its leaves
    lifted = isinstance(run, Inner) and any(y is x for _, y in run.lifted.values())
    inexact = x.dtype.is_floating_point or x.dtype.is_complex
    if lifted or not inexact or _torch.functorch_active() or x.packed.is_inference():
        return False
    if x.source is not None and x.memory.items is not None:
        if x.memory.version or torch.is_inference_mode_enabled():
            return False
        x.packed = _packed_with_history(x, list(map(x.source, run.indices)))
    elif x.packed.requires_grad:
        return False
    else:
        x.packed = x.packed.detach().requires_grad_()
    if x.source is not None:
        x.memory.made_leaf = True
    x.link = None  # a write to its base would make it an ordinary view again
    return True


def _packed_with_history(x: BatchedNested, own: list[Tensor]) -> Tensor:
    """A buffer whose gradient goes to the caller's tensors. Those change when the call ends."""
    frozen = [t for t in own if not t.requires_grad]
    try:
        for t in frozen:
            t.requires_grad_()
        with torch.enable_grad(), _torch.outside_checkpoints():
            return repacked(layout_of(x), own)
    finally:
        for t in frozen:
            t.requires_grad_(False)


def _requires_grad_of(run: Run, given: Any) -> Any:
    """The example's own answer, where its buffer's may be another."""
    if run.plain or not run.context.outermost:
        return NotImplemented
    root = given
    while type(root) is BatchedNested and root.link is not None and not root.link.detaches:
        root = root.link.parent
    memory = root.memory if type(root) is BatchedNested and root.source is not None else None
    if memory is not None and memory.items is not None and not (memory.version or memory.made_leaf):
        answers = [memory.items[i].requires_grad for i in root.run.indices]
        if root.run is run or len(set(answers)) == 1:
            return run.decide(answers, Divergence.REQUIRES_GRAD)
    elif Fact.UNEVEN not in run.seen or type(x := _own(run, given)) is not BatchedNested:
        return NotImplemented
    elif not x.packed.requires_grad:
        return False
    run.abort(Rerun(LoopOnly.UNEVEN, "requires_grad", spoils=True))


def requires_grad_(run: Run, x: Tensor, requires_grad: bool = True) -> Any:
    return x if run.apply(_leaf, x, requires_grad) else NotImplemented


def _set_requires_grad(run: Run, x: Tensor, value: bool) -> Any:
    return None if run.apply(_leaf, x, value) else NotImplemented


def grad(run: Run, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    given = (
        grad_outputs if isinstance(grad_outputs, (tuple, list)) else [grad_outputs] * len(outputs)
    )
    if options.get("is_grads_batched") and all(isinstance(g, Tensor) and g.ndim for g in given):
        once = options | {"is_grads_batched": False, "retain_graph": True}
        rows = [torch.autograd.grad(outputs, inputs, row, **once) for row in zip(*given)]
        return tuple(None if column[0] is None else torch.stack(column) for column in zip(*rows))
    found = run.apply(_buffers, outputs, inputs, given)
    if found is None:
        return NotImplemented
    ys, cotangents, xs = found
    if Fact.TAINTED in run.seen:  # these results will be thrown away, and the history has gaps
        options |= {"allow_unused": True, "materialize_grads": True}
    with run.pause():
        grads = torch.autograd.grad(ys, list(map(alias.in_graph, xs)), cotangents, **options)
    return run.apply(lambda run: tuple(g if g is None else x.like(g) for x, g in zip(xs, grads)))


def _misses_uses(x: BatchedNested) -> bool:
    """Whether, in the loop, `x` may have uses that do not pass its buffer here.

    It may be the very tensor that an op was given, or one that an inner pass went on to use.
    """
    merged = x.memory is not None and x.memory.is_merged and x.link is None
    return (merged or x.may_be_operand) and not x.packed.is_leaf


def _can_reach_all_uses(run: Run, xs: Sequence[BatchedNested]) -> bool:
    """Ops from before narrowing used a wider buffer. A pass that starts this narrow will not."""
    if any(was_narrowed(alias.in_graph(x)) for x in xs):
        if not run.dropped:  # examples left a loop's body, and would again
            return False
        run.note(Fact.TAINTED)
    return True


def _meets_inputs_earlier(run: Run, x: BatchedNested, ys: Sequence[BatchedNested]) -> bool:
    """Whether `x` is a mapped input, and gradients also get to the caller's tensors around it.

    They do if another argument, or a shared tensor, is one of them or was computed from them.
    """
    given = x
    while isinstance(run, Inner) and given.source is None:
        given, run = (
            next((old for old, new in run.lifted.values() if new is given), given),
            run.outer,
        )
    if given.source is None or was_narrowed(alias.in_graph(x)):  # a later pass will tell
        return False
    originals = map(given.source, run.indices)
    return _autograd.reaches([y.packed for y in ys], originals, avoiding=alias.in_graph(x))


def _buffers(run: Run, outputs: Any, inputs: Any, given: Sequence[Any]) -> Any:
    if run.plain or len(given) != len(outputs):
        return None
    ys, xs = [_own(run, y) for y in outputs], [_own(run, x) for x in inputs]
    if not all(type(x) is BatchedNested for x in (*ys, *xs)):
        return None
    run.check_context(True)
    if any(_misses_uses(x) or _meets_inputs_earlier(run, x, ys) for x in xs):
        return None
    if isinstance(run, Inner):  # lifted tensors have lost their ties to one another
        lifted = [y for _, y in run.lifted.values() if y.packed.requires_grad]
        if len(lifted) > 1 and any(x is y for x in xs for y in lifted):
            return None
    cotangents = []
    for y, g in zip(ys, given):
        if g is None and same(y.numel(), 1) and not y.dtype.is_complex:
            cotangents.append(torch.ones_like(y.packed))
        elif isinstance(g, Tensor) and g.ndim == y.ndim:
            if not all(map(same, (g := _own(run, g)).shape, y.dims)):
                return None
            cotangents.append(expand(g, y.dims, y.axes).packed)
        else:
            return None
    if not _can_reach_all_uses(run, xs):
        return None
    return [y.packed for y in ys], cotangents, xs


def _too_early(run: Run | None) -> bool:
    """Whether a hook is due while the function still runs. If so, the loop must.

    The function may go on to read what the hook has stored, and would find one example's gradient.
    """
    if run is None or not run.alive:
        return False
    run.spoil(Rerun(LoopOnly.AUTOGRAD_GRAPH, "a backward hook"))
    return True


def _note(run: Run, hook: str) -> None:
    run.note(Fact.PINNED, Fact.HOOKED)
    run.recorder.fell_back(hook, "a hook is written for one example", user_line())


def _hook_on_examples(run: Run, x: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    if run.plain or type(x := _own(run, x)) is not BatchedNested or holds_examples(hook):
        return NotImplemented
    run.check_context(True)
    if _misses_uses(x) or not _can_reach_all_uses(run, [x]):
        return NotImplemented
    if x.source is not None or not x.packed.requires_grad or isinstance(run, Inner):
        return NotImplemented  # a hook on an input outlives the call
    layout, source = layout_of(x), weakref.ref(run)
    _note(run, "Tensor.register_hook")

    def each(grads: Tensor) -> Tensor | None:
        if _too_early(source()):
            return None
        examples = holding(layout, grads).unbind()
        new = [hook(example) for example in examples[::-1]][::-1]  # the order of the loop's
        if all(g is None for g in new):
            return None
        return repacked(layout, [old if g is None else g for old, g in zip(examples, new)])

    return alias.in_graph(x).register_hook(each)


class ModuleHooks:
    """Torch's `BackwardHook` for one call of a module, on buffers. Hooks run per example."""

    def __init__(self, run: Run, module: Any, hooks: list[Any], pre_hooks: list[Any]) -> None:
        self.run = run
        self.layouts: list[Any] = [None, None]  # of the inputs, and of the outputs
        each = lambda hook, sides: _ForExamples(run, hook, self.layouts, sides)
        with run.pause():
            self.packed = BackwardHook(
                module, [each(h, (0, 1)) for h in hooks], [each(h, (1,)) for h in pre_hooks]
            )
            self.plain = BackwardHook(module, hooks, pre_hooks)
        if isinstance(run, Inner) or Fact.UNEVEN in run.seen or holds_examples(*hooks, *pre_hooks):
            run.leave_batch(Rerun(LoopOnly.AUTOGRAD_GRAPH, "a module's backward hook"))

    def setup_input_hook(self, args: tuple[Any, ...]) -> Any:
        return self._set_up(0, "setup_input_hook", args)

    def setup_output_hook(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return self._set_up(1, "setup_output_hook", result)
        return self._set_up(1, "setup_output_hook", (result,))[0]

    def _set_up(self, side: int, method: str, values: tuple[Any, ...]) -> Any:
        run = self.run
        out = run.apply(self._on_buffers, side, method, values)
        return getattr(self.plain, method)(values) if run.plain else out

    def _on_buffers(self, run: Run, side: int, method: str, values: tuple[Any, ...]) -> Any:
        if run.plain:
            return None
        run.check_context(True)
        tensors = [_own(run, x) if isinstance(x, Tensor) else None for x in values]
        if not (torch.is_grad_enabled() and any(map(_requires_grad, tensors))):
            getattr(self.packed, method)((None,) * len(values))
            self.layouts[side] = [None] * len(values)
            return values
        forms = [x if x is None else batched(x) for x in tensors]
        self.layouts[side] = [x if x is None else layout_of(x) for x in forms]
        _note(run, "a module's backward hook")
        buffers = getattr(self.packed, method)(tuple(x if x is None else x.packed for x in forms))
        out = list(values)
        for i, x in enumerate(forms):
            if x is not None and x.packed.requires_grad:
                out[i] = x.like(buffers[i])
                alias.attach(out[i], tensors[i], None)  # type: ignore[arg-type]
        return getattr(values, "_make", tuple)(out)


def _requires_grad(x: Any) -> bool:
    return x is not None and (x.packed if type(x) is BatchedNested else x).requires_grad


class _ForExamples:
    def __init__(self, run: Run, hook: Any, layouts: list[Any], sides: tuple[int, ...]) -> None:
        self.run, self.hook, self.layouts, self.sides = weakref.ref(run), hook, layouts, sides

    def __call__(self, module: Any, *grads: Sequence[Any]) -> Any:
        """`grads` has a tuple for each side. The hook may replace the first."""
        if _too_early(self.run()):
            return None
        columns = [
            [
                g if g is None else holding(layout, g).unbind()
                for g, layout in zip(side, self.layouts[k])
            ]
            for k, side in zip(self.sides, grads)
        ]
        count = next((len(c) for side in columns for c in side if c is not None), 0)
        rows = [[tuple(c and c[i] for c in side) for side in columns] for i in range(count)]
        new = [self.hook(module, *row) for row in rows[::-1]][::-1]
        if all(result is None for result in new):
            return None
        new = [row[0] if result is None else result for row, result in zip(rows, new)]
        return tuple(
            None if column[0] is None else repacked(layout, column)
            for column, layout in zip(zip(*new), self.layouts[self.sides[0]])
        )


REWRITES.update(dict.fromkeys(resolve("requires_grad_"), requires_grad_))
REWRITES[Tensor.requires_grad.__set__] = _set_requires_grad  # type: ignore[attr-defined]
REWRITES[Tensor.requires_grad.__get__] = lambda run, x: run.apply(_requires_grad_of, x)  # type: ignore[attr-defined]
REWRITES[torch.autograd.grad] = grad
REWRITES[Tensor.register_hook] = lambda run, x, hook: run.apply(_hook_on_examples, x, hook)
