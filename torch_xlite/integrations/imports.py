"""Waits for another library to be imported, so that importing ours need not pay for it."""

import functools
import importlib.machinery
import importlib.util
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> None:
    """Run the action once the module has been imported, which may be now."""
    if name in sys.modules:
        _attempt(name, action)
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


def _attempt(name: str, action: Callable[[], None]) -> None:
    """Another version of a library may lack what a patch needs, and must still be imported."""
    try:
        action()
    except (AttributeError, ImportError, KeyError) as error:
        warnings.warn(f"This version of {name} may not work on xlite: {error!r}", stacklevel=2)


def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Put a function in the place of a module's or class's, which it gets as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return function(original, *args, **kwargs)

    setattr(owner, name, replacement)


class _Watcher:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action = name, action
        self.searching = False

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            del spec.loader.exec_module
            execute(module)
            _attempt(name, self.action)

        spec.loader.exec_module = execute_then_act
        return spec
