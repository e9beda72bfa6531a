"""Turns rustdoc's JSON into Rust that uses each public function, field, variant and trait implementation."""

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

# rustdoc lists these, but no program can name them as bounds, or has a reason to.
IGNORED_TRAITS = {"Drop", "Freeze", "StructuralPartialEq", "UnsafeUnpin"}
PUBLIC_CRATE = {"alloc": "std", "core": "std", "serde_core": "serde"}
FEATURE_OF_MODULE = {"adk": "adk"}


def variant_of(value: Json) -> tuple[str, Any]:
    [pair] = value.items()
    return pair


class Crate:
    """Raises `NotImplementedError` for a kind of item that the API has never had, rather than omit it."""

    def __init__(self, document: Json) -> None:
        self.index, self.paths = document["index"], document["paths"]
        self.public = dict(self.exports(self.item(document["root"]), "stockade"))

    def item(self, number: int) -> Any:
        return self.index[str(number)]

    def exports(self, module: Json, prefix: str) -> Iterator[tuple[int, str]]:
        for item in map(self.item, module["inner"]["module"]["items"]):
            kind, inner = variant_of(item["inner"])
            if kind == "module":
                yield from self.exports(item, f"{prefix}::{item['name']}")
            elif kind == "use":
                yield inner["id"], f"{prefix}::{inner['name']}"
            else:
                yield item["id"], f"{prefix}::{item['name']}"

    def source(self) -> str:
        lines = []
        for number, path in sorted(self.public.items(), key=lambda pair: pair[1]):
            parts = path.split("::")[1:]
            if feature := FEATURE_OF_MODULE.get(parts[0]):
                lines.append(f'#[cfg(feature = "{feature}")]')
            uses = sorted(self.uses(self.item(number), path))
            lines += [f"mod {'_'.join(parts)} {{", *(f"    {use}" for use in uses), "}"]
        return "\n".join(lines) + "\n"

    def uses(self, item: Json, path: str) -> Iterator[str]:
        kind, inner = variant_of(item["inner"])
        if kind == "type_alias":
            names = ", ".join(parameter["name"] for parameter in inner["generics"]["params"])
            yield f"fn alias<{names}>(it: {path}<{names}>) -> {self.type(inner['type'], path)} {{ it }}"
            return
        if kind == "struct":
            shape, layout = variant_of(inner["kind"])
            is_open = layout["has_stripped_fields"] if shape == "plain" else None in layout
            for field in map(self.item, filter(None, layout["fields"] if shape == "plain" else layout)):
                name, type_ = field["name"], self.type(field["inner"]["struct_field"], path)
                yield f"fn field_{name}(it: {path}) {{ let _: &{type_} = &it.{name}; }}"
        elif kind == "enum":
            is_open = False
            yield from (self.variant(self.item(number), path) for number in inner["variants"])
        else:
            raise NotImplementedError(f"{path} is a {kind}")
        if not is_open and "non_exhaustive" not in item["attrs"]:
            raise NotImplementedError(f"{path} could never gain a member: make it #[non_exhaustive]")
        yield from self.implementations([self.item(one)["inner"]["impl"] for one in inner["impls"]], path)

    def variant(self, item: Json, path: str) -> str:
        name, kind = item["name"], item["inner"]["variant"]["kind"]
        fields = [] if kind == "plain" else [self.item(one)["inner"]["struct_field"] for one in kind["tuple"]]
        type_ = f"fn({', '.join(self.type(field, path) for field in fields)}) -> {path}" if fields else path
        return f"fn variant_{name}() {{ let _: {type_} = {path}::{name}; }}"

    def implementations(self, blocks: list[Json], path: str) -> Iterator[str]:
        bounds = set()
        for block in blocks:
            if not block["trait"]:
                yield from (self.call(self.item(number), path) for number in block["items"])
            elif not (block["blanket_impl"] or block["is_negative"]):
                trait = self.path(block["trait"], path).replace("Deserialize<'de>", "DeserializeOwned")
                if trait.rpartition("::")[2] not in IGNORED_TRAITS:
                    bounds.add(f"{self.type(block['for'], path)}: {trait}".replace("&", "&'static "))
        # The compiler rejects a bound on a concrete type that does not hold.
        yield f"fn traits() where {', '.join(sorted(bounds))} {{}}"

    def call(self, item: Json, path: str) -> str:
        function = item["inner"]["function"]
        is_async, output = function["header"]["is_async"], function["sig"]["output"]
        types = [self.type(type_, path) for _, type_ in function["sig"]["inputs"]]
        types = [f"{one} + Send" if is_async and one.startswith("impl ") else one for one in types]
        parameters = ", ".join(f"a{place}: {type_}" for place, type_ in enumerate(types))
        call = f"{path}::{item['name']}({', '.join(f'a{place}' for place in range(len(types)))})"
        result = self.type(output, path) if output else "()"
        if is_async:
            body = f"crate::resolves_to::<{result}>({call});"
        elif result.startswith("impl "):
            body = f"fn is(_: {result}) {{}} is({call});"
        else:
            body = f"let _: {result} = {call};"
        const = "const " if function["header"]["is_const"] else ""
        return f"{const}fn call_{item['name']}({parameters}) {{ {body} }}"

    def type(self, type_: Json, own: str) -> str:
        match variant_of(type_):
            case "generic", "Self":
                return own
            case "generic" | "primitive", name:
                return str(name)
            case "resolved_path", path:
                return self.path(path, own)
            case "borrowed_ref", to:
                lifetime = "'static " if to["lifetime"] == "'static" else ""
                return f"&{lifetime}{'mut ' if to['is_mutable'] else ''}{self.type(to['type'], own)}"
            case "slice", element:
                return f"[{self.type(element, own)}]"
            case "tuple", members:
                return f"({''.join(self.type(member, own) + ',' for member in members)})"
            case "impl_trait", bounds:
                traits = [bound["trait_bound"]["trait"] for bound in bounds if "trait_bound" in bound]
                return "impl " + " + ".join(self.path(trait, own) for trait in traits)
        raise NotImplementedError(type_)

    def path(self, path: Json, own: str) -> str:
        if not (name := self.public.get(path["id"])):
            # rustdoc gives where an item is defined. These crates export it from their top modules.
            crate, module, *_, last = self.paths[str(path["id"])]["path"]
            name = f"{PUBLIC_CRATE.get(crate, crate)}::{module}::{last}"
        given = path["args"]["angle_bracketed"] if path["args"] else {"args": [], "constraints": []}
        arguments = [one.get("lifetime") or self.type(one["type"], own) for one in given["args"]]
        for constraint in given["constraints"]:
            type_ = self.type(constraint["binding"]["equality"]["type"], own)
            arguments.append(f"{constraint['name']} = {type_}")
        return f"{name}<{', '.join(arguments)}>" if arguments else name
