"""A program that was written against the last release keeps working. tests/compatibility has the record."""

import json

import httpx
import pytest
import surfaces
from conftest import STOCKADE


def released_openapi():
    return json.loads((surfaces.RELEASED / "openapi.json").read_text())


def assert_compatible(old, new):
    found = surfaces.breaks(old, new)
    assert not found, "\n".join(found)


def test_the_command_line():
    assert_compatible(surfaces.load("command"), surfaces.of_command(STOCKADE))


def test_the_keys_of_a_policy():
    assert_compatible(surfaces.load("policy"), surfaces.of_policy(STOCKADE))


def test_the_python_package():
    assert_compatible(surfaces.load("python"), surfaces.of_python())


def test_the_http_api(serve):
    document = httpx.get(f"{serve()}/openapi.json").json()
    released = surfaces.of_openapi(released_openapi())
    # These still stream, as tests/service shows. The document omits that, or generated clients lose their types.
    for route in "/v1/run", "/v1/sandboxes/{id}/exec":
        del released[f"POST {route} 200 text/event-stream"]
    assert_compatible(released, surfaces.of_openapi(document))


@pytest.mark.parametrize(
    ("place", "value", "complaint"),
    [
        ("NewSandbox properties image", {"type": "string"}, None),
        ("NewSandbox properties packages maxItems", 65, None),
        ("NewSandbox properties packages maxItems", 63, "now demands maxItems 63"),
        ("NewSandbox properties policy type", "string", "no longer offers the type null"),
        ("NewSandbox required", ["policy"], "now demands policy"),
        ("CodeJob properties", {}, "(CodeJob).code: is gone"),
        ("Encoding enum", ["utf8", "base64", "hex"], None),
        ("Encoding enum", ["utf8"], "no longer offers the value base64"),
        ("Failure properties hint", {"type": "string"}, None),
        ("Failure required", ["code"], "no longer offers message"),
        ("Failure properties code type", ["string", "null"], "now demands handling of null"),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(place, value, complaint):
    changed = released_openapi()
    *parents, key = place.split()
    table = changed["components"]["schemas"]
    for parent in parents:
        table = table[parent]
    table[key] = value
    found = surfaces.breaks(surfaces.of_openapi(released_openapi()), surfaces.of_openapi(changed))
    assert complaint in "\n".join(found) if complaint else found == []
