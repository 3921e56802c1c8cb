"""`torch.export` without Dynamo: the function runs as Python, in one pass on fake tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nestvmap._compat import _dynamo, _torch
from nestvmap._compat._registry import Feature, why_lost
from nestvmap.batching.signals import Signal, Stop
from nestvmap.batching.state import THREAD, Pass
from nestvmap.call import outputs
from nestvmap.call.groups import Unlike, make_group
from nestvmap.call.inputs import Mapped
from nestvmap.compiler import steps
from nestvmap.compiler.tracer import Tracer
from nestvmap.errors import NestvmapError
from nestvmap.kernels.portable import provided
from nestvmap.nested import Partition
from nestvmap.python.numbers.lender import Lender
from nestvmap.python.numbers.survey import Survey
from nestvmap.python.state import trees
from nestvmap.python.state.edits import Given


class Direct(Tracer):
    """Brings batches in and out as the tracer does, with no graph node in between."""

    def __init__(self, run: Any) -> None:
        self.run, self.inputs = run, []

    def apply(self, function: Any, *args: Any, specialise: bool = True) -> Any:
        out = function(self.run, *args)
        if function is not steps.leave or args[1] is None or not self.run.asserted:
            return out
        valid = torch.stack([x.to(self.run.device) for x in self.run.asserted]).all()
        return (
            provided(valid, out) if isinstance(out, Tensor) else (provided(valid, out[0]), *out[1:])
        )

    def bounds(self, partition: Partition) -> Any:
        return None if _torch.is_traced(partition.lengths) else partition.guarded_bounds()


class _Lender(Lender):
    """There is no second pass to learn for, so all code gets its twins as it is called."""

    def __init__(self, run: Pass) -> None:
        super().__init__(run, Survey((), set()), {})
        self.survey.watches = True

    def in_op(self, run: Pass) -> bool:
        return run.depth > 0  # a traced pass is always busy

    def may_lend(self, run: Pass) -> bool:
        return True

    def lends(self, run: Pass) -> bool:
        return False

    def lend(self, x: Any) -> Any:
        return x

    def meet(self, run: Pass, values: Tensor) -> None:
        pass


def trace(
    batched: Any, mapped: list[Mapped], build: trees.Build, kwargs: dict[str, Any], count: int
) -> Any:
    if reason := why_lost(Feature.BATCHING, Feature.COMPILE):
        raise _refusal(reason)
    if batched.batch_norm == "batch":
        raise _refusal('batch_norm is "batch"')
    try:
        group = make_group(mapped)
    except Unlike as unlike:
        raise _refusal(f"`{unlike.name}` differs in structure between examples") from None
    first = next(column.sample for column in group.columns if not column.numbers)
    with steps.own_pass(first, count, batched.randomness) as run, _dynamo.sizes_from_values():
        tracer, THREAD.call = Direct(run), batched.f
        try:
            given = Given([tracer.enter(column) for column in group.columns], run)
            with run.mode:
                out = _Lender(run).call(lambda: batched.f(*build(group.build(given)), **kwargs))
            if run.signal is not None:  # the function has swallowed it
                raise run.signal
            for item in given.changed():
                raise _refusal(f"it changes `{item.name}`")
            results = outputs.flatten(out, batched.out_dims, ())
            for leaf in results.leaves:
                leaf.value = tracer.leave(leaf, count)
            steps.end(run)
        except Signal as signal:
            raise signal.error if isinstance(signal, Stop) else _refusal(str(signal)) from signal
        finally:
            THREAD.call = None
    return outputs.finish(results, mapped)


def _refusal(reason: str) -> NestvmapError:
    return NestvmapError(f"vmap could not be exported: {reason}")
