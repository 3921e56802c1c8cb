"""The ways to run one op on a batch, from the fastest to the one that always works."""

from __future__ import annotations

from typing import Any

from nestvmap import fallback
from nestvmap._compat import _torch
from nestvmap.batching import autocast, rules  # noqa: F401  (rules: to register them)
from nestvmap.batching.memory.results import attach_views
from nestvmap.batching.plan import result_of
from nestvmap.batching.registry import RULES, Alias, Op, Rule
from nestvmap.batching.signals import Decline, Unmet
from nestvmap.batching.state import Pass
from nestvmap.batching.tensor import map_operands, operands


class Job:
    """One call of an op, and how it has fared so far."""

    declined: tuple[Decline, ...] = ()  # why each way that was tried gave up
    way = "rule"  # the kind of event that `explain` shows for it

    def __init__(self, run: Pass, op: Op, call: fallback.Call, draws: bool, pure: Op) -> None:
        """`pure` is `op`, or for an in-place op the same acting on a copy."""
        self.run, self.op, self.call, self.draws, self.pure = run, op, call, draws, pure
        # Its word on how the result aliases is kept only if it holds for the way that succeeds.
        self.rule: Rule | None = None if draws and run.randomness == "same" else RULES[op]

    @property
    def reason(self) -> str:
        return str(self.declined[0]).partition("\n")[0].rstrip(".")


def climb(job: Job) -> Any:
    """The op's result from the first way that takes it. Raises `Decline` if none does."""
    for way in (by_rule, by_rule_with_uniform_dims_fixed, by_torch_vmap):
        try:
            if (out := way(job)) is not NotImplemented:
                return out
        except Decline as declined:
            job.declined += (declined.with_traceback(None),)
    raise type(job.declined[-1])(job.reason)


def by_rule(job: Job) -> Any:
    return NotImplemented if job.rule is None else _run_rule(job, job.rule, *job.call)


def by_rule_with_uniform_dims_fixed(job: Job) -> Any:
    """A ragged dim that has one length in all examples can pass for a fixed one."""
    given, fixed = operands(job.call, []), map_operands(fallback.fix_uniform_dims, job.call)
    if job.rule is None or all(a is b for a, b in zip(given, operands(fixed, []))):
        return NotImplemented
    return fallback.restore_ragged_dims(_run_rule(job, job.rule, *fixed), given)


def by_torch_vmap(job: Job) -> Any:
    """Torch's own batching rule, for operands with no ragged dim."""
    run, rule = job.run, job.rule
    if job.declined and isinstance(job.declined[-1], Unmet) and not run.traced:
        return NotImplemented
    given, fixed = operands(job.call, []), map_operands(fallback.fix_uniform_dims, job.call)
    if job.draws and run.randomness == "different" and not run.traced:
        fallback.require_dense(fixed)  # torch's rule would draw by the order in this pass
        job.rule, job.way = None, "separate"
        return fallback.unbind_compute_rebind(run, job.pure, job.call, draws=True)
    try:
        dense = fallback.under_torch_vmap(run, job.pure, fixed)
        if rule is not None and not (job.draws or run.traced):
            fallback.try_first_example(job.pure, fixed)
    except Decline:
        raise
    except Exception as error:
        raise Decline(describe(error)) from None
    out, job.way = fallback.restore_ragged_dims(dense, given), "torch"
    makes_views = rule is not None and rule.alias not in (Alias.FRESH, Alias.NEW)
    if run.depth == 1 and not makes_views and attach_views(dense, fixed, out, given):
        job.rule = None
    return out


def _run_rule(job: Job, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A rule that raises anything but `Decline` has a bug, unless the op itself raises too."""
    try:
        args, kwargs = rule.read(args, kwargs)
        if _torch.any_autocast():
            return autocast.run_rule(rule.function, job.op, args, kwargs)
        return result_of(rule.function(*args, **kwargs))
    except Decline:
        raise
    except Exception as error:
        kind = Unmet if isinstance(error, RuntimeError | IndexError) else Decline
        text = describe(error)
        job.run.crashes.append((job.op, error))
    raise kind(text)


def describe(error: Exception) -> str:
    """An exception in one line. One that says nothing about the op is raised again."""
    if _torch.is_control_flow(error):
        raise error
    text = str(error).partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {text}"
