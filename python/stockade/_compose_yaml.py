"""Reading a compose file's YAML, with its variables filled in."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dotenv
import yaml  # type: ignore[import-untyped]

MAX_FILE = 1 << 20
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(
    rf"\$(?:(?P<dollar>\$)|(?P<bare>{_NAME})|\{{(?P<name>{_NAME})(?P<operator>\}}|:?[-?+]))"
)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE + 1)
    except OSError as error:
        raise ValueError(f"cannot read {str(path)!r}: {error.strerror}") from None
    if len(content) > MAX_FILE:
        raise ValueError(f"{str(path)!r} is over the limit of {MAX_FILE} bytes")
    return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def read_env_file(path: Path) -> dict[str, str | None]:
    return dict(dotenv.dotenv_values(stream=io.StringIO(read_text(path), newline=None)))


def dump(data: object) -> str:
    return str(yaml.safe_dump(data))


def load(text: str, variables: Mapping[str, str]) -> Any:
    """Every scalar but null stays text, so that a variable's `1.10` or `no` arrives as it was written."""
    try:
        return _loader(text, variables).get_single_data()
    except yaml.YAMLError as error:
        raise ValueError(f"it is not YAML: {error}") from None


def _loader(text: str, variables: Mapping[str, str]) -> Any:
    loader = yaml.SafeLoader(text)
    loader.yaml_implicit_resolvers = {
        start: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for start, resolvers in loader.yaml_implicit_resolvers.items()
    }
    loader.yaml_constructors = loader.yaml_constructors | {
        "tag:yaml.org,2002:str": lambda _, node: interpolate(loader.construct_scalar(node), variables)
    }
    return loader


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Compose's `$A`, `${A}`, `${A:-default}`, `${A:?error}`, `${A:+other}` and `$$`."""
    done, start = "", 0
    while (dollar := text.find("$", start)) >= 0:
        done += text[start:dollar]
        found = _REFERENCE.match(text, dollar)
        if not found and text.startswith("${", dollar):
            raise ValueError(f"{text[dollar:][:40]!r} is not a variable. Write $$ for a dollar sign")
        start = found.end() if found else dollar + 1
        if not found or found["dollar"]:
            done += "$"
        elif found["bare"] or found["operator"] == "}":
            done += variables.get(found["bare"] or found["name"], "")
        else:
            end = _closing_brace(text, start)
            done += _apply(found["name"], found["operator"], text[start:end], variables)
            start = end + 1
    return done + text[start:]


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for index in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[index], 0)
        if depth == 0:
            return index
    raise ValueError(f"a variable in {text[:40]!r} has no closing brace")


def _apply(name: str, operator: str, operand: str, variables: Mapping[str, str]) -> str:
    is_set = bool(variables.get(name)) if operator.startswith(":") else name in variables
    if operator.endswith("+"):
        return interpolate(operand, variables) if is_set else ""
    if is_set:
        return variables[name]
    if operator.endswith("?"):
        raise ValueError(f"the variable {name} is required: {interpolate(operand, variables)}")
    return interpolate(operand, variables)
