"""Fills a folder with small packages: `publish.py FOLDER URL` for pip, npm and cargo, and
`publish.py FOLDER` for NuGet.
"""

import base64
import glob
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

top = Path(sys.argv[1])
probe = Path(__file__).with_name("probe.py").read_text()


def put(path, content):
    (top / path).parent.mkdir(parents=True, exist_ok=True)
    (top / path).write_bytes(content.encode() if isinstance(content, str) else content)


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(folder, files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def described(name, needs=""):
    info = f"{name}-1.0.dist-info"
    return {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }


def for_pip(file, content):
    put(f"files/{file}", content)
    put(
        f"simple/{file.split('-')[0]}/index.html",
        f'<!DOCTYPE html><a href="{sys.argv[2]}/files/{file}">{file}</a>',
    )


def from_source(name, setup):
    build = '[build-system]\nrequires = []\nbuild-backend = "setup"\nbackend-path = ["."]\n'
    for_pip(
        f"{name}-1.0.tar.gz",
        tarred(f"{name}-1.0", {"pyproject.toml": build, "setup.py": setup, "probe.py": probe}),
    )


def for_npm(name, files, **fields):
    manifest = {"name": name, "version": "1.0.0", **fields}
    content = tarred("package", {"package.json": json.dumps(manifest), **files})
    put(f"files/{name}.tgz", content)
    digest = base64.b64encode(hashlib.sha512(content).digest()).decode()
    manifest["dist"] = {"tarball": f"{sys.argv[2]}/files/{name}.tgz", "integrity": f"sha512-{digest}"}
    page = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}}
    put(f"npm/{name}/index.json", json.dumps(page))


def for_cargo(name, code):
    manifest = f'[package]\nname = "{name}"\nversion = "1.0.0"\nedition = "2021"\n'
    content = tarred(f"{name}-1.0.0", {"Cargo.toml": manifest, "src/main.rs": code})
    put(f"api/crates/{name}/1.0.0/download", content)
    digest = hashlib.sha256(content).hexdigest()
    entry = {"name": name, "vers": "1.0.0", "deps": [], "cksum": digest, "features": {}, "yanked": False}
    put(f"cargo/{name[:2]}/{name[2:4]}/{name}", json.dumps(entry))
    put("cargo/config.json", json.dumps({"dl": f"{sys.argv[2]}/api/crates", "auth-required": True}))


def for_nuget(name, code, needs=None):
    root = os.environ["DOTNET_ROOT"]
    references = glob.glob(f"{root}/packs/Microsoft.NETCore.App.Ref/*/ref/*/System.Runtime.dll")[-1:]
    references += [top / f"{needs}.dll"] if needs else []
    put("source.cs", code)
    compiler = [f"{root}/dotnet", "exec", glob.glob(f"{root}/sdk/*/Roslyn/bincore/csc.dll")[-1], "-nologo"]
    options = ["-target:library", f"-out:{top / name}.dll", *(f"-reference:{file}" for file in references)]
    subprocess.run([*compiler, *options, top / "source.cs"], check=True)
    needed = f'<dependencies><dependency id="{needs}" version="1.0.0"/></dependencies>' if needs else ""
    about = (
        f"<id>{name}</id><version>1.0.0</version><authors>tests</authors><description>.</description>{needed}"
    )
    files = {
        f"{name}.nuspec": f"<package><metadata>{about}</metadata></package>",
        f"lib/net6.0/{name}.dll": (top / f"{name}.dll").read_bytes(),
    }
    put(f"{name}.1.0.0.nupkg", zipped(files))
    put(f"flat/{name.lower()}/index.json", '{"versions": ["1.0.0"]}')
    put(f"flat/{name.lower()}/1.0.0/{name.lower()}.1.0.0.nupkg", zipped(files))


if len(sys.argv) == 2:
    for_nuget("Words", 'public static class Words { public static string Hello => "hello"; }')
    for_nuget("Greeter", "public class Greeter { public string Greet() => Words.Hello; }", "Words")
    sys.exit()

words = {"deep/words.py": "HELLO = 'hello'", "words.pth": "deep\n"}
for_pip("words-1.0-py3-none-any.whl", zipped({**described("words"), **words}))
greeter = {
    "greeter.py": "import words\ndef main(): print(words.HELLO)",
    "greeter-1.0.dist-info/entry_points.txt": "[console_scripts]\ngreet = greeter:main\n",
}
for_pip("greeter-1.0-py3-none-any.whl", zipped({**described("greeter", "Requires-Dist: words\n"), **greeter}))
from_source("sleeper", "import time\ntime.sleep(100)")
from_source(
    "nosy",
    f"""
import subprocess, sys, zipfile
def build_wheel(folder, *_, **__):
    report = subprocess.check_output([sys.executable, "probe.py"])
    with zipfile.ZipFile(folder + "/nosy-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in {{**{described("nosy")!r}, "report.json": report}}.items():
            wheel.writestr(name, text)
    return "nosy-1.0-py3-none-any.whl"
""",
)

for_npm("words", {"index.js": "exports.hello = 'hello'"})
greeter = {
    "index.js": "exports.greet = () => require('words').hello",
    "cli.js": "#!/usr/bin/env node\nconsole.log(require('./index.js').greet())",
}
for_npm("greeter", greeter, dependencies={"words": "1"}, bin={"greet": "cli.js"})
for_npm("nosy", {"probe.py": probe}, scripts={"postinstall": "python3 probe.py >report.json"})

for_cargo("salute", 'fn main() { println!("hello") }')
