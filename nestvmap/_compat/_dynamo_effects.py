"""What traced code does to Python objects that are older than it."""

from __future__ import annotations

import inspect
import types
from typing import Any, NamedTuple

from nestvmap._compat._dynamo import dynamo, output_graph
from nestvmap._compat._registry import Feature, patch

ConstDictVariable = dynamo("variables.ConstDictVariable")
DeletedVariable = dynamo("variables.DeletedVariable")
_scopes = dynamo("current_scope_id._current_scope_id")
_BY_VALUE = int, float, bool, str, bytes, types.MethodType
_ABSENT = object()


class _Scope(int):
    """Dynamo stamps each new object with its scope. This one is equal, and can be told apart."""


class _Before(NamedTuple):
    line: str
    attributes: dict[str, Any]  # those that the trace had set
    items: list[Any] | None  # of a dict


class Watch:
    """Notes the changes from now on to older objects, but for those that `package` makes."""

    def __init__(self, package: str) -> None:
        self.package, self.output = package, output_graph()
        self.scope = _scopes.value = _Scope(getattr(_scopes, "value", 1))
        self.draws = len(self.output.random_calls)
        frames = [made.inline_tracer for made in getattr(self.output, "local_generators", ())]
        self.generators = [(frame, len(frame.generated_items)) for frame in frames]
        self.before: dict[Any, _Before] = {}
        self.again: set[Any] = set()
        self.output.nestvmap_watch = self

    def note(self, variable: Any) -> None:
        made = getattr(variable.mutation_type, "scope", 0)
        frame = self.output.current_tx
        if made is self.scope or made > self.scope or _module(frame).startswith(self.package):
            return
        if variable in self.before:
            return self.again.add(variable)
        while frame.parent is not None and _module(frame).startswith("torch."):
            frame = frame.parent
        self.before[variable] = _Before(
            _line(frame),
            dict(self.output.side_effects.store_attr_mutations.get(variable, {})),
            _items(variable),
        )

    def drew(self) -> bool:
        """Whether the code has used Python's `random`."""
        return len(self.output.random_calls) > self.draws

    def stop(self) -> str | None:
        """The line of the first change that has not been undone, if there is one."""
        self.output.nestvmap_watch = None
        lines = [b.line for v, b in self.before.items() if not self._restored(v, b)]
        lines += [_line(frame) for frame, n in self.generators if len(frame.generated_items) != n]
        return lines[0] if lines else None

    def _restored(self, variable: Any, before: _Before) -> bool:
        if before.items is not None:  # Dynamo tells of some changes only when they are made
            now = _items(variable) or []
            alike = len(now) == len(before.items) and all(map(_same, now, before.items))
            return alike and variable in self.again
        attributes = self.output.side_effects.store_attr_mutations.get(variable)
        return bool(attributes) and all(
            _same(value, before.attributes[name])
            if name in before.attributes
            else self._was(variable, name, value)
            for name, value in attributes.items()
        )

    def _was(self, variable: Any, name: str, value: Any) -> bool:
        """Whether the attribute had this value when the trace began."""
        if (contents := getattr(variable, "pre_existing_contents", None)) is not None:  # a cell
            return _same(value, contents)
        if variable.source is None or "value" not in vars(variable):
            return False
        if issubclass(type(value), DeletedVariable):
            return name not in getattr(variable.value, "__dict__", (name,))
        real = inspect.getattr_static(variable.value, name, _ABSENT)
        if self.output.side_effects.id_to_variable.get(id(real)) is value.realize():
            return True
        return value.is_python_constant() and _equal(value.as_python_constant(), real)


def _module(frame: Any) -> str:
    return frame.f_globals.get("__name__") or ""


def _line(frame: Any) -> str:
    return f"{frame.f_code.co_filename}:{frame.lineno}"


def _items(variable: Any) -> list[Any] | None:
    if not issubclass(type(variable), ConstDictVariable):
        return None
    return [part for key, value in variable.items.items() for part in (key.vt, value)]


def _same(a: Any, b: Any) -> bool:
    if a is b or a.realize() is b.realize() or type(a) is type(b) is DeletedVariable:
        return True
    constant = a.is_python_constant() and b.is_python_constant()
    return constant and _equal(a.as_python_constant(), b.as_python_constant())


def _equal(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _BY_VALUE and a == b)


def _noting(stock: Any) -> Any:
    def check_allowed_side_effect(effects: Any, item: Any) -> Any:
        if (watch := getattr(effects.output_graph_weakref(), "nestvmap_watch", None)) is not None:
            watch.note(item)
        return stock(effects, item)

    return check_allowed_side_effect


patch(
    "torch._dynamo.side_effects.SideEffects.check_allowed_side_effect",
    "A change to Python state that outlives the function breaks the graph",
    _noting,
    Feature.COMPILE,
)
