"""Diverting the calls of a function, wherever they come from, by swapping its `__code__`.

The stand-in has the function's parameters and free variables, and hands the call to a hook. A
function that is made during the pass gets it from the constants of the function around it.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import threading
import types
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

Hook = Callable[[types.FunctionType, tuple[Any, ...], dict[str, Any]], Any]

_LOCK = threading.RLock()
_ORIGINALS: dict[int, tuple[CodeType, CodeType]] = {}  # by id: a stand-in, and its original
_WANTED: dict[types.FunctionType, dict[object, frozenset[CodeType]]] = {}  # by each user
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PLACEHOLDER = "the hook"
FILE = "<nestvmap region>"


def original(code: CodeType) -> CodeType:
    return _ORIGINALS[id(code)][1] if id(code) in _ORIGINALS else code


def code_of(f: Any) -> CodeType:
    """The function's own code, even while some call has swapped it."""
    code = f.__code__
    return _ORIGINALS[id(code)][1] if id(code) in _ORIGINALS else code


def codes_of(functions: Iterable[Any]) -> list[CodeType]:
    codes = list(map(operator.attrgetter("__code__"), functions))
    found = map(_ORIGINALS.__contains__, map(id, codes)) if _ORIGINALS else ()
    for place in list(itertools.compress(itertools.count(), found)):
        codes[place] = original(codes[place])
    return codes


def can_divert(code: CodeType) -> bool:
    """A comprehension's code has a parameter that no source can name."""
    names = *code.co_varnames, *code.co_freevars
    is_function = code.co_flags & inspect.CO_NEWLOCALS and not code.co_flags & _SUSPENDS
    return bool(is_function) and all(map(str.isidentifier, names))


def _signature(code: CodeType) -> tuple[str, str]:
    """The source of its parameters, and of the arguments that pass them on."""
    names, count = iter(code.co_varnames), code.co_posonlyargcount
    ordered = [next(names) for _ in range(code.co_argcount)]
    named = [next(names) for _ in range(code.co_kwonlyargcount)]
    more = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    rest = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    first = [*ordered[:count], *["/"] * bool(count), *ordered[count:]]
    given = [*ordered, *more, *[f"{name}={name}" for name in named], *rest]
    return ", ".join([*first, *(more or ["*"] * bool(named)), *named, *rest]), ", ".join(given)


def _diverted(code: CodeType, inner: CodeType, hook: Hook) -> CodeType:
    """A stand-in for `code`, whose hook gets a function with the code `inner`."""
    (parameters, arguments), free = _signature(code), ", ".join(code.co_freevars)
    source = f"""def outer({free}):
        def stand_in({parameters}):
            return {_PLACEHOLDER!r}.__call__(lambda: [{free}], {arguments})"""
    made = _nested(_nested(compile(source, FILE, "exec"))[0])[0]
    assert made.co_freevars == code.co_freevars

    def call(scope: Any, /, *args: Any, **kwargs: Any) -> Any:
        f = types.FunctionType(inner, scope.__globals__, closure=scope.__closure__)
        f.__qualname__ = f"<locals>.{inner.co_qualname}"  # or a route would expect this very one
        return hook(f, args, kwargs)

    constants = [call if x == _PLACEHOLDER else x for x in made.co_consts]
    return made.replace(
        co_consts=(*constants, inner),  # for whoever reads what the function mentions
        co_name=code.co_name,
        co_qualname=code.co_qualname,
    )


def _nested(code: CodeType) -> list[CodeType]:
    return [x for x in code.co_consts if type(x) is CodeType]


@functools.lru_cache(maxsize=4096)
def within(code: CodeType) -> frozenset[CodeType]:
    """This code, and that of the functions that it makes."""
    return frozenset([code]).union(*map(within, _nested(code)))


@functools.cache
def _stand_in(code: CodeType, file: str, chosen: frozenset[CodeType], hook: Hook) -> CodeType:
    """Code from two files can be equal."""
    inner = code
    if chosen - {code}:
        swap = lambda x: _stand_in(x, file, chosen & within(x), hook) if chosen & within(x) else x
        constants = [swap(x) if type(x) is CodeType else x for x in code.co_consts]
        inner = code.replace(co_consts=tuple(constants))
    made = _diverted(code, inner, hook) if code in chosen else inner
    _ORIGINALS.update({id(x): (x, code) for x in (inner, made)})
    return made


def divert(user: object, objects: Iterable[Any], chosen: frozenset[CodeType], hook: Hook) -> None:
    """Until `restore(user)`, divert the `chosen` code of the functions among these objects."""
    files = {code.co_filename for code in chosen}
    functions = [f for f in objects if type(f) is types.FunctionType]
    with _LOCK:
        for f in functions:
            if (code := code_of(f)).co_filename in files and (own := chosen & within(code)):
                _WANTED.setdefault(f, {})[user] = own
                _update(f, hook)


def restore(user: object, hook: Hook) -> None:
    with _LOCK:
        for f in [f for f, users in _WANTED.items() if user in users]:
            _WANTED[f][user] = frozenset()
            _update(f, hook)
            del _WANTED[f][user]
            if not _WANTED[f]:
                del _WANTED[f]


def _update(f: types.FunctionType, hook: Hook) -> None:
    code = code_of(f)
    chosen = frozenset[CodeType]().union(*_WANTED[f].values()) & within(code)
    f.__code__ = _stand_in(code, code.co_filename, chosen, hook) if chosen else code
