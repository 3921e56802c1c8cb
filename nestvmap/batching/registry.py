"""Which rule serves which op.

Ops are named by string: "sum" is `torch.sum` and `Tensor.sum`, whichever exist. A prefix picks one
place: "torch.", "Tensor.", "F.", or a submodule such as "linalg.".
"""

from __future__ import annotations

import enum
import functools
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from nestvmap._compat import _torch
from nestvmap.batching.plan import planned
from nestvmap.batching.scalars import Scalars, declared, parse
from nestvmap.batching.state import current

Op = Callable[..., Any]
Function = TypeVar("Function", bound=Op)
# NumPy's spellings, which torch's argument parser accepts too.
KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Alias(enum.Enum):
    """How, in the loop, an op's result relates to the memory of its first tensor argument."""

    FRESH = "new memory"
    NEW = "new memory, and the rule always allocates, so that nothing needs checking"
    VIEW = "always a view"
    RESHAPE = "a view if the argument is contiguous, otherwise it depends on the strides"
    MAYBE = "may be a view of any argument"
    SELF = "the argument itself when the rule returns that, otherwise new memory"


@dataclass(frozen=True, eq=False)
class Rule:
    function: Op
    alias: Alias | Callable[..., Alias] = Alias.FRESH  # a callable gets the op's arguments
    keeps_order: bool = False  # in the loop, contiguous operands give a contiguous result
    scalars: Scalars = ()
    plans: bool = False  # `function` may return a `Plan`

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """An op's arguments as `function` takes them."""
        if kwargs and not kwargs.keys().isdisjoint(KEYWORDS):
            kwargs = {KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        return parse(self.scalars, args, kwargs) if self.scalars else (args, kwargs)


class _Rules(dict[Op, Rule]):
    """Gives None for an op with no rule. Another library's op is found by name, on first use."""

    def __missing__(self, op: Op) -> Any:
        if isinstance(op, (_torch.OpOverload, _torch.OpOverloadPacket)):
            make = FOREIGN.get(str(op).removesuffix(".default"))
            if make is not None:
                function = make(op)
                self[op] = Rule(function, scalars=declared(function))
        return dict.get(self, op)


RULES: dict[Op, Rule] = _Rules()
FOREIGN: dict[str, Callable[[Op], Op]] = {}
NAMES: dict[Op, str] = {}
ABSENT: set[str] = set()  # the names that this torch has no op for, where a test looks for typos
MODULES: dict[str, str] = {}  # from a name as registered to the module of its rule, for the docs


def resolve(names: str) -> list[Op]:
    """The ops with these space-separated names. Any release may remove one."""
    ops = []
    for name in names.split():
        prefix, _, last = name.rpartition(".")
        known = {"torch": torch, "Tensor": Tensor, "F": F}
        prefixes = prefix.split() or ("torch", "Tensor")
        places = {p: known.get(p) or operator.attrgetter(p)(torch) for p in prefixes}
        found = {p: getattr(place, last) for p, place in places.items() if hasattr(place, last)}
        found = {p: op for p, op in found.items() if callable(op) or p == "Tensor"}
        if not found:
            ABSENT.add(name)
        for place, op in found.items():
            op = op if callable(op) else op.__get__  # a property arrives as its getter
            NAMES.setdefault(op, f"{'' if place in known else 'torch.'}{place}.{last}")
            ops.append(op)
    return ops


def rule(names: str, **traits: Any) -> Callable[[Function], Function]:
    """Register a function with the op's own signature. `traits` are the fields of `Rule`.

    It runs with the mode off, so ops on plain tensors cost what they always do. Ops on per-example
    tensors still dispatch. A rule for an in-place op returns the target's new value.
    """

    def register(function: Function) -> Function:
        family(lambda op: function, names, **traits)
        return function

    return register


def family(make: Callable[[Op], Op], names: str, **traits: Any) -> None:
    """Register `make(op)` for each op."""
    for op in resolve(names):
        made = make(op)
        function = made.decide if isinstance(made, planned) else made
        RULES[op] = Rule(function, scalars=declared(function), plans=function is not made, **traits)
    _note_module(names)


def foreign(make: Callable[[Op], Op], names: str) -> None:
    """`family` for ops in `torch.ops`, such as "torchvision.nms", that may not exist yet.

    Autocast stays on while such a rule runs.
    """
    FOREIGN.update(dict.fromkeys(names.split(), make))
    _note_module(names)


def _note_module(names: str) -> None:
    frame: Any = sys._getframe(1)
    while frame.f_globals is globals():
        frame = frame.f_back
    MODULES.update(dict.fromkeys(names.split(), frame.f_globals["__name__"]))


def decomposition(names: str, **traits: Any) -> Callable[[Function], Function]:
    """Register a function written for one example. It runs as user code does, with the mode on."""

    def register(function: Function) -> Function:
        rule(names, **traits)(as_user_code(function))
        return function

    return register


def as_user_code(function: Op) -> Op:
    @functools.wraps(function)
    def with_mode(*args: Any, **kwargs: Any) -> Any:
        with current().mode:
            return function(*args, **kwargs)

    return with_mode


def name_of(op: Op) -> str:
    """The op as the user would write it."""
    name = NAMES.get(op) or torch.overrides.resolve_name(op) or getattr(op, "__name__", repr(op))
    return name.replace("torch.nn.functional.", "F.").replace("torch.Tensor.", "Tensor.")
