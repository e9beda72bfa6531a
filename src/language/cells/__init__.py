"""The stateful interpreter, which runs in the guest. This file loads the others, from memory and as needed.

It needs only the standard library, and nothing depends on its behaving: a cell can change any of it.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import sys
import types

PACKAGE = "_stockade_cells"


class Loader:
    def __init__(self, sources: dict[str, str]) -> None:
        self.sources = {PACKAGE: "", **{f"{PACKAGE}.{name}": text for name, text in sources.items()}}

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self.sources:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name == PACKAGE)  # type: ignore[arg-type]

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        # No file in the working directory may stand in for what these modules import.
        path, sys.path = sys.path, [folder for folder in sys.path if folder]
        try:
            exec(compile(self.sources[module.__name__], "<interpreter>", "exec"), vars(module))  # noqa: S102
        finally:
            sys.path = path


def start(sources: dict[str, str], workspace: bytes) -> None:
    sys.meta_path.insert(0, Loader(sources))
    vars(importlib.import_module(f"{PACKAGE}.files"))["WORKSPACE"] = os.fsdecode(workspace)
    importlib.import_module(f"{PACKAGE}.interpreter").Interpreter().serve()
