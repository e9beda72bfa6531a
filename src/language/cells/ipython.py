"""The common classes of IPython.display, for a Python that has no IPython."""

from __future__ import annotations

import html
import importlib
import json
import os
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class DisplayObject:
    """Takes data, a file's name or an address. A string in first place may be any of them."""

    kind = ""

    def __init__(self, data: Any = None, url: str | None = None, filename: Any = None, **_: object) -> None:
        if isinstance(data, str) and data.startswith(("http://", "https://")) and isinstance(self, Image):
            data, url = None, data
        elif isinstance(data, os.PathLike) or (isinstance(data, str) and self.is_file_name(data)):
            data, filename = None, data
        if filename is not None:
            with open(filename, "rb") as file:
                data = file.read()
        if data is None and not (url and isinstance(self, Image)):
            raise ValueError(f"{type(self).__name__} needs data or a file's name")
        self.data, self.url, self.filename = data, url, filename

    def is_file_name(self, text: str) -> bool:
        return os.path.isfile(text)

    def form(self) -> Any:
        return self.data.decode(errors="replace") if isinstance(self.data, bytes) else self.data

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {self.kind: self.form()}

    def __repr__(self) -> str:
        return f"<IPython.core.display.{type(self).__name__} object>"


class HTML(DisplayObject):
    kind = "text/html"


class Markdown(DisplayObject):
    kind = "text/markdown"


class SVG(DisplayObject):
    kind = "image/svg+xml"


class Latex(DisplayObject):
    kind = "text/latex"


class Math(Latex):
    def form(self) -> str:
        return f"$\\displaystyle {super().form().strip('$')}$"


class JSON(DisplayObject):
    kind = "application/json"

    def form(self) -> Any:
        return json.loads(self.data) if isinstance(self.data, (str, bytes)) else self.data


class Image(DisplayObject):
    def is_file_name(self, text: str) -> bool:
        # Anything else is base64, which has no dot.
        return "." in text or os.path.isfile(text)

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        if self.data is None:
            return {"text/html": f'<img src="{html.escape(self.url or "")}"/>'}
        if self.data[:2] in (b"\xff\xd8", "/9"):
            return {"image/jpeg": self.data}
        return {"image/png": self.data} if self.data[:4] in (b"\x89PNG", "iVBO") else {}


CLASSES = {kind.__name__: kind for kind in (HTML, Image, JSON, Latex, Markdown, Math, SVG)}


def fill(module: types.ModuleType, functions: dict[str, Any]) -> None:
    def missing(name: str) -> object:
        # Tools ask any module for lower-case names, and expect an AttributeError.
        kind = ImportError if name[:1].isupper() else AttributeError
        raise kind(f"{module.__name__}.{name} needs IPython, which is not installed: %pip install ipython")

    vars(module)["__getattr__"] = missing
    if module.__name__.endswith(".display"):
        vars(module).update(CLASSES, **functions)
    elif module.__name__ == "IPython":
        # matplotlib and others ask these of an IPython that has been imported.
        vars(module).update(get_ipython=lambda: None, version_info=(8, 24, 0, ""), __version__="8.24.0")
        importlib.import_module("IPython.display")
