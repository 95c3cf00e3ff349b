"""A backend's own ways to compute an op, or a step of one. The portable rule is the last choice."""

import contextlib
import contextvars
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from torch_xlite.runtime import modes

F = TypeVar("F", bound=Callable[..., Any])


class _Candidate(NamedTuple):
    function: Callable[..., Any]
    when: Callable[..., bool]


class Kernels:
    """For each rule or step, one backend's candidates in the order in which they are tried."""

    def __init__(self) -> None:
        self.table: dict[Callable[..., Any], list[_Candidate]] = defaultdict(list)

    def replaces(
        self, portable: Callable[..., Any], when: Callable[..., bool] = lambda: True
    ) -> Callable[[F], F]:
        """Register a function in the place of an op's rule, or of a `step`.

        Both it and `when` take any of that one's parameters, by name. It must give that one's
        results but for their last bits. `XLITE_DISABLE` turns it off by its name.
        """

        def register(function: F) -> F:
            self.table[inspect.unwrap(portable)].append(_Candidate(function, when))
            return function

        return register

    def names(self) -> set[str]:
        return {each.function.__name__ for found in self.table.values() for each in found}

    @contextlib.contextmanager
    def chosen(self) -> Iterator[None]:
        token = _chosen.set(self)
        try:
            yield
        finally:
            _chosen.reset(token)


_chosen: contextvars.ContextVar[Kernels] = contextvars.ContextVar("kernels")


def call(portable: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the first candidate that accepts these arguments, or else the portable function."""
    kernels = _chosen.get(None)
    if kernels is not None and portable in kernels.table:
        bound = inspect.signature(portable).bind(*args, **kwargs)
        bound.apply_defaults()
        for function, when in kernels.table[portable]:
            if not modes.is_disabled(function.__name__) and _by_name(when, bound.arguments):
                return _by_name(function, bound.arguments)
    return portable(*args, **kwargs)


def step(portable: F) -> F:
    """Marks a function that rules share, so that a backend can replace it for all of them."""
    return cast(F, functools.wraps(portable)(functools.partial(call, portable)))


def _by_name(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    return function(**{name: arguments[name] for name in inspect.signature(function).parameters})
