"""Replaces `released/` with this checkout's interfaces. CONTRIBUTING.md says when, and how to run it."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

sys.path.append(str(Path(__file__).parents[1] / "clients"))

import rust_api
import surfaces
from conftest import CHECKOUT, STOCKADE, service


def rust_source(scratch: Path) -> str:
    # rustdoc's JSON is unstable. With the variable set for cargo too, every dependency would be built again.
    rustdoc = scratch / "rustdoc"
    rustdoc.write_text(
        '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@" -Zunstable-options --output-format json'
    )
    rustdoc.chmod(0o755)
    command = ["cargo", "doc", "--locked", "--lib", "--no-deps", "--features", "adk"]
    subprocess.check_call(command, cwd=CHECKOUT, env=os.environ | {"RUSTDOC": str(rustdoc)})
    crate = rust_api.Crate(json.loads((STOCKADE.parents[1] / "doc/stockade.json").read_text()))
    return "// Written by record.py. Do not edit it to make a change compile.\n\n" + crate.source()


with tempfile.TemporaryDirectory() as scratch:
    (surfaces.RELEASED / "api.rs").write_text(rust_source(Path(scratch)))
    surfaces.save("command", surfaces.of_command(STOCKADE))
    surfaces.save("policy", surfaces.of_policy(STOCKADE))
    surfaces.save("python", surfaces.of_python())
    with service(Path(scratch), None, {}) as url:
        (surfaces.RELEASED / "openapi.json").write_text(
            httpx.get(f"{url}/openapi.json", trust_env=False).text
        )
