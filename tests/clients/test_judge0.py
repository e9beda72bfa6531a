"""Judge0's own SDK, unmodified. With no client it turns to a public service, so every call names one."""

import judge0
import pytest
from judge0 import File, Filesystem, Status, Submission
from support import WAIT_TIMEOUT

ADD = "print(sum(map(int, input().split())))"
ADD_IN_C = '#include <stdio.h>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d\\n", a + b); }'
USERS_OF_FILES = {
    judge0.PYTHON: "import factor; print(factor.FACTOR * int(open('data/n.txt').read()))",
    judge0.C: r"""
        #include <stdio.h>
        #include "factor.h"
        int main() { int n; fscanf(fopen("data/n.txt", "r"), "%d", &n); printf("%d\n", FACTOR * n); }
    """,
}


@pytest.fixture(scope="module")
def client(serve, keys):
    url = serve(STOCKADE_API_KEY=keys["key"])
    assert url.startswith("http://127.0.0.1:")
    return judge0.Client(f"{url}/judge0", {"X-Auth-Token": keys["key"]})


def run(client, **submission):
    assert isinstance(client, judge0.Client)
    client.retry_strategy = judge0.MaxWaitTime(WAIT_TIMEOUT)
    return judge0.run(client=client, **submission)


def test_one_submission(client):
    done = run(client, source_code=ADD, language=judge0.PYTHON, stdin="40 2", expected_output="42")
    assert (done.status, done.stdout, done.stderr, done.exit_code) == (Status.ACCEPTED, "42\n", None, 0)
    assert done.time > 0 and done.memory > 0 and done.created_at <= done.finished_at


def test_a_batch_of_two_languages_on_test_cases(client):
    submissions = [
        Submission(source_code=ADD, language=judge0.PYTHON),
        Submission(source_code=ADD_IN_C, language=judge0.C),
    ]
    done = run(client, submissions=submissions, test_cases=[("1 2", "3"), ("2 2", "5")])
    expected = [(Status.ACCEPTED, "3\n"), (Status.WRONG_ANSWER, "4\n")]
    assert [(one.status, one.stdout) for one in done] == expected * 2


def test_a_compile_error(client):
    done = run(client, source_code="int main() { return missing; }", language=judge0.C)
    assert (done.status, done.stdout) == (Status.COMPILATION_ERROR, None)
    assert "missing" in done.compile_output


def test_a_runtime_error(client):
    done = run(client, source_code="raise SystemExit('no')", language=judge0.PYTHON)
    assert (done.status, done.stderr, done.exit_code) == (Status.RUNTIME_ERROR_NZEC, "no\n", 1)


@pytest.mark.parametrize(("language", "source"), list(USERS_OF_FILES.items()), ids=["python", "c"])
def test_additional_files(client, language, source):
    contents = {"factor.py": "FACTOR = 7", "factor.h": "#define FACTOR 7", "data/n.txt": "6"}
    files = Filesystem(content=[File(name=name, content=content) for name, content in contents.items()])
    done = run(client, source_code=source, language=language, additional_files=files)
    assert (done.status, done.stdout) == (Status.ACCEPTED, "42\n"), done


def test_a_wrong_key_is_refused(client):
    with pytest.raises(RuntimeError) as caught:
        judge0.Client(client.endpoint, {"X-Auth-Token": "wrong"})
    assert caught.value.__cause__.response.status_code == 401
