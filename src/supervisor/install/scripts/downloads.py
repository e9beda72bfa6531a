"""Prints where a cargo registry keeps its files. The argument is the URL of its index."""

import json
import sys
import urllib.parse
import urllib.request

with urllib.request.urlopen(sys.argv[1].rstrip("/") + "/config.json", timeout=10) as answer:
    url = urllib.parse.urlsplit(json.loads(answer.read(1 << 16))["dl"])
sys.stdout.write(f"{url.scheme}://{url.netloc}")
