"""Judging, blobs, stored jobs and the account, on a local engine and on a service."""

import hashlib

import httpx
import pytest
from anyio.from_thread import start_blocking_portal
from conftest import service
from support import HOST, WAIT_TIMEOUT, Blocking, refused, snippets

import stockade
from stockade import Case, Program

DOUBLE = "read n; echo $((2 * n))"
FOREVER = "exec sleep 600"


@pytest.fixture(scope="module", params=["sync-local", "async-service"])
def connected(request, devbox_service):
    if request.param == "sync-local":
        with stockade.Client(**HOST) as client:
            yield client
    else:
        with (
            start_blocking_portal() as portal,
            Blocking(portal, stockade.AsyncClient(**devbox_service)) as client,
        ):
            yield client


@pytest.fixture
def client(connected):
    """Each test starts with no job and no blob."""
    for job in connected.jobs(limit=None):
        job.delete()
    for blob in connected.blobs():
        connected.delete_blob(blob)
    return connected


@pytest.fixture
def remote(devbox_service):
    with stockade.Client(**devbox_service) as client:
        yield client


def verdicts(judgement):
    return [case.verdict for case in judgement.cases]


def test_each_case_gets_its_verdict(client):
    cases = [
        Case("2", "4"),
        Case("2", "5"),
        Case(b"\xff", "é", args=["od"]),
        Case(args=["false"]),
        Case(args=["sleep", "600"], limits={"timeout": "50ms"}),
    ]
    judgement = client.judge(f'[ $# = 0 ] || exec "$@"; {DOUBLE}', "bash", cases=iter(cases))
    assert verdicts(judgement) == ["accepted", "wrong_answer", "wrong_answer", "runtime_error", "time_limit"]
    assert (judgement.verdict, judgement.ok, judgement.message) == ("wrong_answer", False, None)
    right, wrong, binary, failed, _ = judgement.cases
    assert (right.ok, right.result.stdout, right.checker) == (True, "4\n", None)
    assert 0 < right.result.peak_rss_bytes <= right.result.peak_memory_bytes
    assert (wrong.index, wrong.ok, wrong.message) == (1, False, 'line 1: expected "5", found "4"')
    assert "000377" in binary.result.stdout and 'expected "é"' in binary.message
    assert failed.result.exit_code == 1


def test_compare_and_stop_on_failure(remote):
    cases = [Case("", "a  b"), Case("", "a b\n")]
    assert remote.judge("echo a b", "bash", cases=cases, compare="tokens").ok
    stopped = remote.judge("echo a b", "bash", cases=cases, stop_on_failure=True)
    assert verdicts(stopped) == ["wrong_answer", "skipped"] and stopped.cases[1].result is None


def test_a_checker_and_an_interactor(client):
    at_least = '[ $(cat "$2") -ge $(cat "$3") ] || { echo "$WHY" >&2; exit 1; }'
    checker = Program(at_least, "bash", env={"WHY": "too small"})
    checked = client.judge(DOUBLE, "bash", cases=[Case("2", "3"), Case("2", "5")], checker=checker)
    assert verdicts(checked) == ["accepted", "wrong_answer"]
    assert (checked.cases[1].message, checked.cases[1].checker.exit_code) == ("too small", 1)

    interactor = Program('cat "$1"; read answer; [ $answer = 4 ]', "bash")
    talked = client.judge(DOUBLE, "bash", cases=[Case("2\n"), Case("3\n")], interactor=interactor)
    assert verdicts(talked) == ["accepted", "wrong_answer"]
    assert [case.interactor.exit_code for case in talked.cases] == [0, 1]


def test_compile_args_reach_the_compiler(remote):
    source, cases = "int main() { return CODE; }", [Case()]
    assert remote.run(source, "c", compile_args=["-DCODE=3"], labels={"user": "ann"}).exit_code == 3
    built = remote.judge(source, "c", cases=cases, compile_args=["-DCODE=0"])
    assert built.ok and built.compile.ok
    broken = remote.judge(source, "c", cases=cases)
    assert (broken.verdict, verdicts(broken)) == ("compile_error", ["skipped"])
    assert "CODE" in broken.compile.stderr
    assert refused(lambda: remote.run(source, "c", compile_args=["-fplugin=x"])).field == "compile_args"


def test_a_case_is_streamed_while_a_later_one_runs(client):
    cases = [Case(args=["echo", "first"]), Case(args=["sleep", "600"])]
    with client.stream_judge('exec "$@"', "bash", cases=cases) as stream:
        first = next(stream)
        assert (first.index, first.verdict, first.result.stdout) == (0, "accepted", "first\n")
    assert "killed when its block ended" in str(refused(stream.wait))

    with client.stream_judge(DOUBLE, "bash", cases=[Case("1", "2"), Case("1", "3")]) as stream:
        streamed = sorted(stream, key=lambda case: case.index)
        assert tuple(streamed) == stream.wait().cases
        assert verdicts(stream.wait()) == ["accepted", "wrong_answer"]


def test_a_case_names_blobs(client, tmp_path):
    data = bytes(range(256)) * 4096
    (tmp_path / "input").write_bytes(data)
    with (tmp_path / "input").open("rb") as file:
        stdin = client.upload_blob(file)
    digest = hashlib.sha256(data).hexdigest()
    expected = client.upload_blob(f"{digest}  -")
    assert (stdin.id, stdin.size) == (digest, len(data)) and client.blob(digest) == stdin
    assert client.blobs() == sorted([stdin, expected], key=lambda blob: blob.id)
    assert client.usage().stored_bytes["blobs"] >= stdin.size + expected.size

    cases = [Case(stdin, expected), Case(b"other", expected)]
    assert verdicts(client.judge("sha256sum", "bash", cases=cases)) == ["accepted", "wrong_answer"]
    job = client.submit("true", "bash", cases=cases, idempotency_key="once")
    client.delete_blob(digest)
    assert client.submit("true", "bash", cases=cases, idempotency_key="once").id == job.id
    assert client.blobs() == [expected] and refused(lambda: client.blob(digest)).code == "not_found"
    assert refused(lambda: client.judge("true", "bash", cases=cases)).field == "cases[0].stdin_blob"


def test_a_stored_job_keeps_its_result(client):
    run = client.submit(DOUBLE, "bash", stdin="21", idempotency_key="first try", attempts=1)
    judge = client.submit(DOUBLE, "bash", cases=[Case("1", "2"), Case("1", "3")])
    assert run.wait(WAIT_TIMEOUT).stdout == "42\n"
    assert (run.kind, run.state, run.attempts) == ("run", "finished", 1)
    assert run.created <= run.ended < run.expires
    assert verdicts(client.job(judge.id).wait(WAIT_TIMEOUT)) == ["accepted", "wrong_answer"]
    judge.refresh()
    assert (judge.kind, judge.state) == ("judge", "finished")

    assert client.submit(DOUBLE, "bash", stdin="21", idempotency_key="first try").id == run.id
    assert (
        refused(lambda: client.submit("true", "bash", idempotency_key="first try")).code == "already_exists"
    )
    assert [job.id for job in client.jobs()] == [judge.id, run.id]
    assert [job.id for job in client.jobs(limit=1)] == [judge.id]
    run.delete()
    assert refused(run.refresh).code == "not_found"


def test_a_stored_job_outlasts_a_wait_and_can_be_cancelled(client):
    job = client.submit(FOREVER, "bash")
    with pytest.raises(TimeoutError):
        job.wait(0.05)
    assert job.state in ("queued", "running") and job.ended is None
    job.cancel()
    assert job.state == "cancelled" and type(refused(job.wait)) is stockade.JobCancelledError
    assert [one.id for one in client.jobs(state="cancelled")] == [job.id]
    assert client.jobs(state="running") == []


def test_jobs_that_another_client_submitted(remote, devbox_service):
    headers = {"Authorization": f"Bearer {devbox_service['key']}"}
    with httpx.Client(base_url=devbox_service["url"], headers=headers) as http:
        text, missing = (
            remote.job(http.post("/v1/jobs", json={"run": {"command": command}}).json()["id"])
            for command in (["echo", "é"], ["no-such-program"])
        )
    result = text.wait(WAIT_TIMEOUT)
    assert (result.stdout, result.raw_stdout) == ("é\n", "é\n".encode())
    assert type(refused(missing.wait)) is stockade.ProgramNotFoundError and missing.state == "failed"


def test_a_list_is_read_to_its_last_page(client, monkeypatch):
    monkeypatch.setattr("stockade._calls._PAGE_SIZE", 2)
    blobs = sorted(client.upload_blob(str(number)).id for number in range(4))
    assert [blob.id for blob in client.blobs()] == blobs
    jobs = [client.submit("true", "bash").id for _ in range(4)][::-1]
    assert [job.id for job in client.jobs(limit=None)] == jobs
    assert [job.id for job in client.jobs(limit=3)] == jobs[:3]


def test_a_restart_keeps_jobs_and_parks_sandboxes(tmp_path, keys):
    variables = {"STOCKADE_API_KEY": keys["key"]}
    with service(tmp_path, None, variables) as url, stockade.Client(url, key=keys["key"]) as client:
        job = client.submit("cat", "bash", cases=[Case(client.upload_blob("42"), "42")])
        sandbox = client.sandbox()
        sandbox.write_file("kept", "yes")
        assert (sandbox.parked, sandbox.restored) == (False, None)
    with service(tmp_path, None, variables) as url, stockade.Client(url, key=keys["key"]) as client:
        assert client.job(job.id).wait(WAIT_TIMEOUT).ok
        [parked] = client.sandboxes()
        assert (parked.id, parked.parked, parked.restored) == (sandbox.id, True, None)
        assert parked.read_file("kept") == b"yes"
        [restored] = client.sandboxes()
        assert not restored.parked and restored.restored > job.created
        restored.close()


def test_a_state_folder_gives_a_job_to_no_client_with_other_mounts(tmp_path):
    (mounted := tmp_path / "mounted").mkdir()
    options = HOST | {"state_dir": tmp_path / "state"}
    with stockade.Client(**options) as client:
        assert client.exec("true").ok
        job = client.submit(FOREVER, "bash")
    with stockade.Client(**options, read=[f"{mounted}:/data"]) as other:
        assert other.usage().runs >= 1
        # A tenant's jobs start oldest first.
        assert other.submit("true", "bash").wait(WAIT_TIMEOUT).ok
        assert other.job(job.id).state == "queued"


def test_usage_and_policies(remote):
    with stockade.Client(**HOST, policy="strict", limits={"processes": 7}) as client:
        assert client.exec("true").ok
        usage, own = client.usage(), client.policies()[0]
    assert (usage.runs, usage.queued_jobs) == (1, 0) and usage.cpu_ms > 0
    assert usage.stored_bytes == {"snapshots": 0, "blobs": 0, "jobs": 0}
    assert (own.name, own.limits["processes"], own.allow_hosts, own.image) == ("strict", 7, (), None)

    devbox, default = remote.policies()
    assert (devbox.name, default.name) == ("devbox", "default") and "-O*" in default.compile_args
    assert remote.exec("true", policy="default", limits=default.limits).ok


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"cases": []}, "cases"),
        ({"cases": Case()}, "cases"),
        ({"cases": [Case(), ("1", "2")]}, "cases[1]"),
        ({"cases": [Case("1", 2)]}, "cases[0].expected_output"),
        ({"cases": [Case("\ud800")]}, "cases[0].stdin"),
        ({"cases": [Case(limits={"memory": "1TiB"})]}, "cases[0].limits.memory"),
        ({"checker": "exit 0"}, "checker"),
        ({"checker": Program("", args="x")}, "checker.args"),
        ({"interactor": Program("", "no-such-language")}, "interactor.language"),
        ({"compare": "fuzzy"}, "compare"),
        ({"compile_args": "-O2"}, "compile_args"),
        ({"labels": {"": "x"}}, "labels"),
        ({"stdin": "1"}, "stdin"),
    ],
)
def test_a_wrong_argument_is_named(remote, options, field):
    assert refused(lambda: remote.judge("", **{"cases": [Case()]} | options)).field == field


def test_a_wrong_key_or_id_is_not_sent(remote):
    for key in ("", " a", "é", "a\nb", "x" * 256, 7):
        assert refused(lambda key=key: remote.submit("", idempotency_key=key)).field == "idempotency_key"
    assert refused(lambda: remote.submit("", attempts=0)).field == "attempts"
    for call in (remote.job, remote.blob, remote.delete_blob):
        assert refused(lambda call=call: call("..")).code == "invalid_request"


def test_the_manual(remote):
    [snippet], names = [one for one in snippets("docs/guides/python.md") if "client.judge" in one], {}
    exec(snippet, names)  # noqa: S102
    assert names["grade"](remote, "print(sum(map(int, input().split())))") == 2
    assert names["grade"](remote, "print(3)") == 1
