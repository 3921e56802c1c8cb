"""What the examples of a call have given so far, and what of that has yet to reach the caller."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nestvmap.batching.reasons import LoopOnly
from nestvmap.call import outputs, writeback
from nestvmap.call.inputs import Mapped
from nestvmap.call.passes import Finished
from nestvmap.errors import NestvmapError
from nestvmap.interpreter.run import Run


class Answers:
    def __init__(self, count: int, out_dims: Any, progress: bool) -> None:
        self.furthest = -1  # no pass has given a result for an example after this one
        self._finished: list[Finished] = []
        self._singles = outputs.Singles(out_dims)  # of the examples that ended on plain tensors
        self._bar = _open_bar(count) if progress else None

    def add_example(self, index: int, out: Any) -> None:
        self._singles.add(index, out)
        if self._bar is not None:
            self._show_progress()

    def add_pass(self, run: Run, finished: Finished) -> None:
        if run.cause is not None and run.cause.reason is not LoopOnly.CHANGE:
            writeback.commit([edit.make for _, edit in finished.edited])
            return self.add_example(run.indices[0], finished.results)
        self._finished.append(finished)
        self.furthest = max(self.furthest, finished.results.indices[-1])
        if self._bar is not None:
            self._show_progress()

    def forget_last_example(self) -> None:
        self._singles.pop()

    def forget_from(self, index: int) -> None:
        counts = [bisect.bisect_left(done.results.indices, index) for done in self._finished]
        self._finished = [
            done if count == len(done.results.indices) else done.first(count)
            for done, count in zip(self._finished, counts)
        ]
        self.furthest = min(self.furthest, index - 1)

    def edits(self, before: int) -> list[Callable[[], None]]:
        return [edit.make for done in self._finished for i, edit in done.edited if i < before]

    def writes(self) -> list[Callable[[], None]]:
        return writeback.steps([write for done in self._finished for write in done.writes()])

    def result(self, mapped: Sequence[Mapped], device: torch.device, is_inner: bool) -> Any:
        parts = [finished.results for finished in self._finished]
        if self._singles.indices:
            parts.append(self._singles.stack(device, packed=not parts))
        merged = outputs.merge(parts)
        if self._singles.indices:
            outputs.infer_ragged_results(merged, mapped)
        return outputs.finish(merged, mapped, is_inner)

    def _show_progress(self) -> None:
        done = sum(len(finished.results.indices) for finished in self._finished)
        self._bar.update(done + len(self._singles.indices) - self._bar.n)  # type: ignore[union-attr]

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _open_bar(total: int) -> Any:
    try:
        from tqdm.auto import tqdm  # type: ignore[import-untyped]
    except ImportError as error:
        raise NestvmapError("vmap: progress=True needs tqdm: pip install tqdm") from error
    return tqdm(total=total, unit="example")
