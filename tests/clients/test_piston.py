"""A published Piston client, unmodified. Its default address is a public host, so only `client` makes one."""

import httpx
import pytest
from ultra_piston import File, PistonClient
from ultra_piston.errors import BadRequestError, UnexpectedStatusError


def client(url, key):
    assert url.startswith("http://127.0.0.1:")
    return PistonClient(base_url=f"{url}/api/v2/", api_key=key, rate_limit=0)


@pytest.fixture(scope="module")
def keyed(serve, keys):
    return serve(f'[tenants.bot]\nkey_sha256 = ["{keys["key_sha256"]}"]')


@pytest.fixture(scope="module")
def keyless(serve):
    return serve("[tenants.anyone]\nkeyless = true")


@pytest.fixture(scope="module", params=["keyed", "keyless"])
def piston(request, keys):
    return client(request.getfixturevalue(request.param), keys["key"] if request.param == "keyed" else None)


def test_a_listed_runtime_runs_by_its_alias_and_version(piston):
    [python] = [runtime for runtime in piston.get_runtimes() if runtime.language == "python"]
    assert "py" in python.aliases
    source = File(content="import platform; print(platform.python_version())")
    out = piston.post_execute("py", python.version, source)
    assert (out.language, out.version, out.run.stdout) == ("python", python.version, python.version + "\n")


def test_an_interpreted_program(piston):
    source = File(name="add.py", content="import sys; print(int(input()) * int(sys.argv[1])); sys.exit(3)")
    out = piston.post_execute("python", "3.x", source, stdin="6", args=["7"])
    assert (out.run.output, out.run.code, out.run.signal, out.compile) == ("42\n", 3, None, None)


def test_a_compiled_program(piston):
    source = File(content='#include <stdio.h>\nint main() { printf("%d\\n", 6 * 7); }')
    out = piston.post_execute("c", "*", source)
    assert (out.compile.code, out.run.code, out.run.stdout) == (0, 0, "42\n")


def test_a_program_that_does_not_compile(piston):
    out = piston.post_execute("gcc", "*", File(name="main", content="int main() { return missing; }"))
    assert out.compile.code == 1 and "missing" in out.compile.stderr
    assert out.run.model_dump() == out.compile.model_dump()


def test_a_program_that_times_out(piston):
    out = piston.post_execute("bash", "*", File(content="echo started; sleep 60"), run_timeout=1000)
    assert (out.run.stdout, out.run.code, out.run.signal) == ("started\n", None, "SIGKILL")


def test_an_unknown_runtime_is_a_bad_request(piston):
    with pytest.raises(BadRequestError):
        piston.post_execute("python", "1.0.0", File(content=""))


def test_a_missing_key_and_a_wrong_one_are_refused(keyed, keyless):
    for refused in client(keyed, None), client(keyless, "wrong"):
        with pytest.raises(UnexpectedStatusError, match="401"):
            refused.get_runtimes()


def test_what_piston_lets_other_clients_send(keyless):
    files = [
        {"name": "data", "content": "3432", "encoding": "hex"},
        {"name": "show.sh", "content": "cat data", "encoding": "utf-8"},
    ]
    request = {"language": "bash", "version": "*", "files": files, "unknown": 1}
    assert httpx.post(f"{keyless}/api/v2/execute/", json=request).json()["run"]["stdout"] == "42"
    assert httpx.get(f"{keyless}/api/v2/runtimes/").json() == httpx.get(f"{keyless}/api/v2/runtimes").json()
    answer = httpx.post(f"{keyless}/api/v2/execute", json=request | {"language": "cobol"})
    assert (answer.status_code, answer.json()) == (400, {"message": "cobol-* runtime is unknown"})
