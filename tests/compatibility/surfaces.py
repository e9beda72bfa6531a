"""Describes an interface as items, each with what it offers a program and what it demands of one.

A later version is compatible if it has every item, offers no less and demands no more.
"""

import dataclasses
import dis
import importlib
import inspect
import json
import re
import subprocess
import typing
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RELEASED = Path(__file__).parent / "released"
PYTHON_MODULES = ["stockade", "stockade.adk", "stockade.deepagents", "stockade.inspect"]
# With the dataclasses, the only classes that a program constructs. It gets the others from calls.
CONSTRUCTED = {"AsyncClient", "Client", "StockadeError", "StockadeSandbox"}
LOWER_BOUNDS = {"minimum", "exclusiveMinimum", "minLength", "minItems"}
UPPER_BOUNDS = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}

Surface = dict[str, set[str]]
"""By item, facts that start with `offers ` or `demands `."""


def breaks(old: Surface, new: Surface) -> list[str]:
    """One line for each change that could break a program."""
    found = [f"{item}: is gone" for item in old.keys() - new.keys()]
    for item in old.keys() & new.keys():
        lost = [fact for fact in old[item] - new[item] if fact.startswith("offers ")]
        added = [fact for fact in new[item] - old[item] if fact.startswith("demands ")]
        found += [f"{item}: no longer {fact}" for fact in lost]
        found += [f"{item}: now {fact}" for fact in added if not is_looser_bound(fact, old[item])]
    return sorted(found)


def is_looser_bound(demand: str, before: set[str]) -> bool:
    _, key, *value = demand.split()
    if key not in LOWER_BOUNDS | UPPER_BOUNDS:
        return False
    sign = 1 if key in LOWER_BOUNDS else -1
    bounds = [float(fact.split()[2]) for fact in before if fact.startswith(f"demands {key} ")]
    return any(sign * float(value[0]) <= sign * bound for bound in bounds)


def load(name: str) -> Surface:
    return {item: set(facts) for item, facts in json.loads((RELEASED / f"{name}.json").read_text()).items()}


def save(name: str, surface: Surface) -> None:
    lines = [f"{json.dumps(item)}: {json.dumps(sorted(surface[item]))}" for item in sorted(surface)]
    (RELEASED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def of_command(stockade: Path, *words: str) -> Surface:
    """The subcommands, options and arguments, as `-h` lists them."""
    text = subprocess.check_output([stockade, *words, "-h"], text=True)
    name = " ".join(["stockade", *words])
    usage = re.findall(r"^Usage: .*", text, re.MULTILINE)[0]
    surface = {name: {f"demands {option}" for option in re.findall(r"(?<![\[\w-])--\w[\w-]*", usage)}}

    def details(about: str) -> set[str]:
        values = "".join(re.findall(r"\[possible values: (.*?)\]", about)).replace(",", "").split()
        defaults = re.findall(r"\[default: (.*?)\]", about)
        return {f"offers the value {one}" for one in values} | {
            f"offers the default {one}" for one in defaults
        }

    for short, long, value, about in re.findall(
        r"^  (?:(-\w), |    )(--[\w-]+)( <\S+| \[<\S+)?(.*(?:\n {10}.*)*)", text, re.MULTILINE
    ):
        facts = surface[f"{name} {long}"] = details(about)
        facts |= {"offers a value"} if value else set()
        facts |= {"demands a value"} if value.startswith(" <") else set()
        facts |= {f"offers {short}"} if short else set()
    arguments = re.findall(r"^  ([<\[])\S+[>\]](\.\.\.)?(.*)", text, re.MULTILINE)
    for place, (bracket, many, about) in enumerate(arguments, 1):
        surface[f"{name} argument {place}"] = details(about) | ({"offers repeats"} if many else set())
        surface[name] |= {f"demands argument {place}"} if bracket == "<" else set()
    listing = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for subcommand in set(re.findall(r"^  (\S+)", listing, re.MULTILINE)) - {"help"}:
        surface |= of_command(stockade, *words, subcommand)
    return surface


def of_policy(stockade: Path) -> Surface:
    """The keys of a policy."""

    def keys(table: dict[str, Any], prefix: str) -> Iterator[str]:
        for key, value in table.items():
            yield prefix + key
            if isinstance(value, dict):
                yield from keys(value, f"{prefix}{key}.")

    policy = json.loads(subprocess.check_output([stockade, "policy", "show", "--json"]))
    return {key: set() for key in keys(policy, "")}


def of_openapi(document: dict[str, Any]) -> Surface:
    """Each route, parameter and field. Patterns are left out, because two cannot be compared."""
    surface: Surface = defaultdict(set)

    def add(schema: dict[str, Any], item: str, is_request: bool, within: tuple[str, ...] = ()) -> None:
        facts = surface[item]
        if reference := schema.get("$ref", "").rpartition("/")[2]:
            if reference not in within:
                add(document["components"]["schemas"][reference], item, is_request, (*within, reference))
            return
        types = {schema["type"]} if isinstance(schema.get("type"), str) else set(schema.get("type", []))
        types |= {"integer"} if "number" in types else set()
        required = schema.get("required", [])
        values = {f"offers the value {value}" for value in schema.get("enum", [])}
        if is_request:
            facts |= {f"offers the type {one}" for one in types} | {f"demands {key}" for key in required}
            facts |= {f"demands {key} {schema[key]}" for key in schema.keys() & (LOWER_BOUNDS | UPPER_BOUNDS)}
            facts |= {"demands a listed value"} if values else set()
            facts |= {"demands only known fields"} if schema.get("additionalProperties") is False else set()
        else:
            facts |= {f"demands handling of {one}" for one in types} | {f"offers {key}" for key in required}
        facts |= values

        parts = [(f"{item}.{key}", part) for key, part in schema.get("properties", {}).items()]
        parts += [(f"{item}[]", schema.get(key)) for key in ("items", "additionalProperties")]
        parts += [(item, part) for part in schema.get("allOf", [])]
        choices = schema.get("oneOf", []) + schema.get("anyOf", [])
        # Forms such as the three of a job have different fields, so each is an item of its own.
        has_forms = sum("$ref" in choice for choice in choices) > 1
        for choice in choices:
            form = choice.get("$ref", "").rpartition("/")[2] if has_forms else ""
            parts.append((f"{item}({form})" if form else item, choice))
        for name, part in parts:
            if isinstance(part, dict):
                add(part, name, is_request, within)

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            facts = surface[route] = {f"offers the id {operation['operationId']}"}
            facts |= (
                {"demands a key"} if all(operation.get("security", document["security"]) or [0]) else set()
            )
            for parameter in operation.get("parameters", []):
                name = f"{parameter['in']} {parameter['name']}"
                facts |= {f"demands {name}"} if parameter.get("required") else set()
                add(parameter["schema"], f"{route} {name}", True)
            request = operation.get("requestBody", {})
            facts |= {"demands a body"} if request.get("required") else set()
            for status, message in {"request": request, **operation["responses"]}.items():
                surface[f"{route} {status}"] = set()
                for media, body in message.get("content", {}).items():
                    add(body.get("schema", {}), f"{route} {status} {media}", status == "request")
    return dict(surface)


def of_python() -> Surface:
    """What each module exports, the classes' public members, and their parameters."""
    surface: Surface = {}
    for module in map(importlib.import_module, PYTHON_MODULES):
        for name in module.__all__:
            surface |= of_value(f"{module.__name__}.{name}", getattr(module, name))
    return surface


def of_value(item: str, value: Any) -> Surface:
    if inspect.isfunction(value) or inspect.ismethod(value):
        return {item: of_function(value)}
    if not inspect.isclass(value):
        return {item: set()}
    own = [base for base in value.__mro__ if base.__module__.partition(".")[0] == "stockade"]
    bases = [
        base.__name__ for base in value.__mro__[1:] if base.__module__ == "builtins" and base is not object
    ]
    surface = {item: {f"offers the base {name}" for name in bases}}
    for base in own:
        names = {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(init := vars(base).get("__init__")):
            names |= {step.argval for step in dis.get_instructions(init) if step.opname == "STORE_ATTR"}
        if not (value.__name__ in CONSTRUCTED or dataclasses.is_dataclass(value)):
            names.discard("__init__")
        for name in names:
            # pydantic adds the names that start with model_.
            if re.fullmatch(r"(?!model_)[a-z]\w*|__(init|a?(enter|exit|iter|next))__", name):
                member = getattr(value, name, None)
                surface |= of_value(f"{item}.{name}", None if inspect.isclass(member) else member)
    return surface


def of_function(function: Any) -> set[str]:
    facts = {"offers a coroutine" if inspect.iscoroutinefunction(function) else "offers a plain call"}
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if typing.get_origin(one.annotation) is typing.Unpack:
            facts |= {f"offers {key}=" for key in typing.get_args(one.annotation)[0].__annotations__}
        elif one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            facts.add(f"offers {one.kind.description} arguments")
        elif one.name != "self":
            facts |= {f"offers {one.name}="} if one.kind != one.POSITIONAL_ONLY else set()
            facts |= {f"offers {one.name} in place {place}"} if one.kind != one.KEYWORD_ONLY else set()
            facts |= {f"demands {one.name}"} if one.default is one.empty else set()
    return facts
