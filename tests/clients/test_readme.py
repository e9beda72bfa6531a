"""The README's `curl` line, as it is written, against a service with no config."""

import json
import os
import re
import subprocess
from pathlib import Path

README = Path(__file__).parents[2] / "README.md"
ADDRESS = "http://127.0.0.1:7878"


def test_the_curl_line_runs_code(serve, keys):
    [line] = re.findall(r"^curl .*", README.read_text(), re.MULTILINE)
    assert re.findall(r"\w+://[^/ ]+", line) == [ADDRESS]
    key = {"STOCKADE_API_KEY": keys["key"]}
    said = subprocess.check_output(["sh", "-c", line.replace(ADDRESS, serve(**key))], env=os.environ | key)
    out = json.loads(said)
    assert (out["status"], out["exit_code"], out["stdout"]) == ("exited", 0, "42\n")
