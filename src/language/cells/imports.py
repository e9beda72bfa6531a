"""Changes to importing: libraries show things through the interpreter, and new installs are found."""

from __future__ import annotations

import contextlib
import importlib
import os
import site
import sys
import time
import types
from importlib.machinery import ModuleSpec, PathFinder

from .files import WORKSPACE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from .interpreter import Interpreter

START = time.time_ns()
STAND_INS = ("IPython", "IPython.display", "IPython.core", "IPython.core.display")


def install(interpreter: Interpreter) -> None:
    def show_plotly(fig: Any, *_: object, **__: object) -> None:
        interpreter.display(
            importlib.import_module("plotly.graph_objects").Figure(fig) if isinstance(fig, dict) else fig
        )

    ipython = {
        "display": interpreter.display,
        "update_display": lambda value, **options: interpreter.display(value, raw=options.get("raw", False)),
        "publish_display_data": lambda data, *_, **__: interpreter.display(data, raw=True),
        # What has been sent cannot be taken back.
        "clear_output": lambda wait=False: None,
    }
    replacements: dict[str, dict[str, Any]] = {
        # A backend would be lost at matplotlib.use("Agg").
        "matplotlib.pyplot": {"show": lambda *_, **__: interpreter.show_figures()},
        "plotly.io._renderers": {"show": show_plotly},
        # IPython 8 moved them from the first of these to the second.
        "IPython.core.display": ipython,
        "IPython.core.display_functions": ipython,
    }
    sys.meta_path.insert(0, Replacer(replacements))
    sys.meta_path.append(StandInFinder(ipython))


class Replacer:
    """Replaces functions of a module as soon as it has been imported."""

    def __init__(self, replacements: dict[str, dict[str, Any]]) -> None:
        self.replacements = replacements

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.replacements else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_replace(module: types.ModuleType) -> None:
                load(module)
                vars(module).update(self.replacements.get(module.__name__, {}))

            vars(spec.loader)["exec_module"] = load_and_replace
        return spec


class StandInFinder:
    """Provides IPython.display where IPython is not installed. A library that looks for IPython finds none."""

    def __init__(self, functions: dict[str, Any]) -> None:
        self.functions = functions

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in STAND_INS or not (is_imported_by_user() if name == "IPython" else has_stand_in()):
            return None
        return ModuleSpec(name, self, is_package=not name.endswith(".display"))  # type: ignore[arg-type]

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        from . import ipython

        ipython.fill(module, self.functions)


def is_imported_by_user() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return file.startswith(("<cell ", WORKSPACE + "/")) and "-packages/" not in file


def has_stand_in() -> bool:
    return isinstance(getattr(sys.modules.get("IPython"), "__loader__", None), StandInFinder)


class Site:
    """Does for later installs what `site` did at the start."""

    def __init__(self) -> None:
        # In newer Pythons the first call imports modules, so it comes before the working directory is searched.
        importlib.invalidate_caches()
        self.system = site.getsitepackages()
        self.user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        self.known = {folder for folder in self.user + self.system if os.path.isdir(folder)}
        self.path_files = self.list_path_files()

    def list_path_files(self) -> set[tuple[str, str, int]]:
        found: set[tuple[str, str, int]] = set()
        for folder in self.known:
            with contextlib.suppress(OSError):
                names = [name for name in os.listdir(folder) if name.endswith(".pth") and name[0] != "."]
                found.update((folder, name, os.stat(f"{folder}/{name}").st_mtime_ns) for name in names)
        return found

    def refresh(self) -> None:
        # The import system's listings go by a folder's time, which may not have moved since a file came.
        importlib.invalidate_caches()
        for folder in self.user + self.system:
            if folder not in self.known and os.path.isdir(folder):
                self.known.add(folder)
                later = (
                    n for n, other in enumerate(sys.path) if folder in self.user and other in self.system
                )
                sys.path.insert(next(later, len(sys.path)), folder)
        # An editable install is a .pth file.
        before, self.path_files = self.path_files, self.list_path_files()
        for folder, name, _ in sorted(self.path_files - before):
            site.addpackage(folder, name, None)
        if has_stand_in() and PathFinder.find_spec("IPython"):
            for name in STAND_INS:
                sys.modules.pop(name, None)
