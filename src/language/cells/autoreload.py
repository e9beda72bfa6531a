"""%autoreload: runs a module again when its file has changed, and updates what was imported from it."""

from __future__ import annotations

import contextlib
import importlib
import linecache
import os
import sys
import time
import types
import weakref

from .imports import START

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# For each file, the time of the change that was loaded last.
loaded: dict[str, int] = {}
# Every version of each function and class that is still in use, by its module and name.
versions: dict[tuple[str, str], weakref.WeakSet[Any]] = {}
last_check = START


def reload_changed() -> None:
    global last_check
    since, last_check = last_check, time.time_ns()
    for name, module in list(sys.modules.items()):
        # Not getattr, which makes a lazy module load.
        path = object.__getattribute__(module, "__dict__").get("__file__") if is_module(module) else None
        if not isinstance(path, str) or not path.endswith(".py") or "-packages/" in path:
            continue
        with contextlib.suppress(OSError):
            changed = os.stat(path).st_ctime_ns
            # A module that was imported since the last check may have been edited after its import.
            is_stale = changed != loaded[path] if path in loaded else changed >= since - 20_000_000
            loaded[path] = changed
            if is_stale:
                reload(name, module)


def is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


def reload(name: str, module: types.ModuleType) -> None:
    for key, old in list(vars(module).items()):
        if isinstance(old, (type, types.FunctionType)) and old.__module__ == name:
            versions.setdefault((name, key), weakref.WeakSet()).add(old)
    with contextlib.suppress(OSError):
        # The bytecode has its source's time in whole seconds, so it can pass for that of a newer source.
        os.remove(vars(module).get("__cached__") or "")
    linecache.cache.pop(vars(module)["__file__"], None)
    try:
        importlib.reload(module)
    except Exception as error:  # noqa: BLE001 - the cell may be the one that repairs it
        print(f"autoreload of {name} failed: {type(error).__name__}: {error}", file=sys.stderr)
        return
    for key, new in list(vars(module).items()):
        for old in list(versions.get((name, key), ())):
            update(old, new)


def update(old: Any, new: Any) -> bool:
    """Changes `old` in place to behave as `new`, if it can."""
    if old is new:
        return True
    if isinstance(old, types.FunctionType) and isinstance(new, types.FunctionType):
        if old.__code__.co_freevars != new.__code__.co_freevars:
            return False
        for part in ("__code__", "__defaults__", "__kwdefaults__", "__doc__"):
            setattr(old, part, getattr(new, part))
        # A decorator's wrapper stays the same, and what it wraps changes.
        update(getattr(old, "__wrapped__", None), getattr(new, "__wrapped__", None))
        return True
    if not (isinstance(old, type) and isinstance(new, type)):
        return False
    for key, member in vars(new).items():
        is_slot = isinstance(member, (types.MemberDescriptorType, types.GetSetDescriptorType))
        if not is_slot and not (
            isinstance(member, types.FunctionType) and update(vars(old).get(key), member)
        ):
            with contextlib.suppress(AttributeError, TypeError):
                setattr(old, key, member)
    return True
