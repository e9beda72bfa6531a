"""schemathesis against the service's own document. EXAMPLES and SEED give a longer or another session."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx

HERE = Path(__file__).parent
CONFIG = """
[ports]
origin = "http://*.localhost"

[tenants.fuzzer]
key_sha256 = ["{key_sha256}"]
max_sandboxes = 1000
"""


def test_schemathesis_finds_nothing(serve, keys, tmp_path):
    url = serve(CONFIG.format(**keys))
    command = [Path(sys.executable).with_name("schemathesis"), "--config-file", HERE / "schemathesis.toml"]
    command += ["run", f"{url}/openapi.json", "--header", f"Authorization: Bearer {keys['key']}"]
    command += ["--checks", "all", "--phases", "examples,coverage,fuzzing,stateful"]
    command += ["--max-examples", os.environ.get("EXAMPLES", "10"), "--seed", os.environ.get("SEED", "1")]
    variables = {"PYTHONPATH": str(HERE), "URL": url, "KEY": keys["key"]}
    assert subprocess.call(command, cwd=tmp_path, env=os.environ | variables) == 0

    metrics = httpx.get(f"{url}/metrics").text
    answers = set(re.findall(r'responses_total\{route="(.+)",status="(\d+)"\}', metrics))
    assert not {answer for answer in answers if answer[1].startswith("5")}
    # With made-up ids, each of these would give only a 404.
    with_id = {route for route in httpx.get(f"{url}/openapi.json").json()["paths"] if "{id}" in route}
    served = {route for route, status in answers if status.startswith("2")}
    websockets = {"/v1/sandboxes/{id}/attach", "/v1/sandboxes/{id}/tunnel"}
    assert with_id - served == websockets
    assert {(route, "400") for route in websockets} <= answers
