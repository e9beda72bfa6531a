"""The forms in which a value can be shown, such as HTML and PNG."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import sys

from .reply import encoded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMS = [
    (b"h", "text/html", "_repr_html_"),
    (b"m", "text/markdown", "_repr_markdown_"),
    (b"l", "text/latex", "_repr_latex_"),
    (b"s", "image/svg+xml", "_repr_svg_"),
    (b"j", "application/json", "_repr_json_"),
    (b"p", "image/png", "_repr_png_"),
    (b"g", "image/jpeg", "_repr_jpeg_"),
]


def forms_of(value: Any) -> list[tuple[bytes, bytes]]:
    if is_instance(value, "matplotlib.figure", "Figure"):
        return [(b"p", rendered(value))]
    bundle = ask(value, "_repr_mimebundle_", include=None, exclude=None)
    bundle = dict(bundle) if isinstance(bundle, dict) else {}
    if is_instance(value, "plotly.basedatatypes", "BaseFigure"):
        with contextlib.suppress(Exception):
            # Without plotly.js itself, which would add megabytes to each figure.
            bundle["text/html"] = value.to_html(include_plotlyjs="cdn", full_html=False)
            bundle["application/json"] = json.loads(value.to_json())
    return forms_in(
        {kind: bundle[kind] if kind in bundle else ask(value, method) for _, kind, method in FORMS}
    )


def forms_in(bundle: dict[str, Any]) -> list[tuple[bytes, bytes]]:
    """Takes a MIME bundle, as Jupyter has them."""
    forms = []
    for tag, kind, _ in FORMS:
        form = bundle.get(kind)
        with contextlib.suppress(Exception):
            if form is None:
                continue
            if tag == b"j":
                form = json.dumps(form, allow_nan=False)
            if tag in b"pg" and isinstance(form, str):
                form = base64.b64decode(form)
            forms.append((tag, encoded(form) if isinstance(form, str) else bytes(memoryview(form))))
    return forms


def is_instance(value: object, module: str, name: str) -> bool:
    """Does not import the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def ask(value: object, method: str, **options: None) -> Any:
    """Looks at the type, because some objects answer to any name. A form that fails is left out."""
    if not hasattr(type(value), method):
        return None
    answer = None
    with contextlib.suppress(Exception):
        answer = getattr(value, method)(**options)
    return answer[0] if isinstance(answer, tuple) and answer else answer


def rendered(figure: Any) -> bytes:
    image = io.BytesIO()
    try:
        figure.savefig(image, format="png", bbox_inches="tight")
    finally:
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(figure)
    return image.getvalue()
