"""The Inspect AI environment, under Inspect's own checks and in real evaluations."""

import asyncio
import contextlib
import re

import inspect_ai
import pytest
from inspect_ai import util
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import solver
from inspect_ai.tool import bash_session
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from support import HOST, WAIT_TIMEOUT, snippets

NEED_A_SECOND_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


def config(**options):
    from stockade.inspect import StockadeConfig

    return StockadeConfig(**HOST, **options)


@contextlib.asynccontextmanager
async def task(config):
    """Gives a context manager for the environment of one sample."""
    kind = registry_find_sandboxenv("stockade")

    @contextlib.asynccontextmanager
    async def sample():
        environments = await kind.sample_init("test", config, {})
        try:
            yield environments["default"]
        finally:
            await kind.sample_cleanup("test", config, environments, False)

    await kind.task_init("test", config)
    try:
        yield sample
    finally:
        await kind.task_cleanup("test", config, True)


@pytest.fixture(scope="module")
def outcomes():
    """What each check raised. Those that mostly sleep do so beside the others."""

    async def check(sample, name):
        async with sample() as environment:
            [outcome] = await asyncio.gather(getattr(self_check, name)(environment), return_exceptions=True)
            return name, outcome

    async def main():
        async with task(config()) as sample:
            sleepers = {name for name in self_check.__all__ if "timeout" in name}
            sleeping = asyncio.gather(*(check(sample, name) for name in sleepers))
            return dict(
                [await check(sample, name) for name in set(self_check.__all__) - sleepers] + await sleeping
            )

    return asyncio.run(main())


@pytest.mark.parametrize("name", self_check.__all__)
def test_self_check(name, outcomes):
    if name in NEED_A_SECOND_USER:
        assert isinstance(outcomes[name], util.SandboxUserUnsupportedError)
    elif outcomes[name]:
        raise outcomes[name]


def test_the_manual_counts_the_checks(outcomes):
    assert (len(outcomes), list(outcomes.values()).count(None)) == (50, 47)


def test_failures_are_what_inspect_expects(tmp_path):
    (policy := tmp_path / "tight.toml").write_text("[limits]\ntimeout = 3\nmemory = '64MiB'\noutput = '8KiB'")

    async def main():
        async with task(config(policy=str(policy))) as sample, sample() as box:
            missing = await box.exec(["no-such"], timeout=600)
            assert missing.returncode == 127 and "no-such" in missing.stderr
            assert "nowhere" in (await box.exec(["true"], cwd="nowhere")).stderr
            assert "NUL" in (await box.exec(["echo", "\0"])).stderr
            hog = await box.exec(["python3", "-c", "x = b'x' * (256 << 20)"])
            assert hog.returncode == 137 and "memory limit" in hog.stderr
            with pytest.raises(util.OutputLimitExceededError, match="8192 bytes"):
                await box.exec(["seq", "10000"])
            with pytest.raises(util.SandboxTimeoutError) as caught:
                await box.exec(["sh", "-c", "echo begun; sleep 600"], timeout=1)
            assert caught.value.truncated_output == "begun\n"
            await box.write_file("mine", "")
            async with sample() as other:
                assert (await other.exec(["ls"])).stdout == ""
            with pytest.raises(util.SandboxUnavailableError):
                await other.exec(["true"])

    asyncio.run(main())


def test_a_sample_never_gets_the_policy_of_another_configuration(tmp_path):
    kind, other = registry_find_sandboxenv("stockade"), config()

    async def main():
        async with task(config(read=(f"{tmp_path}:/data",))) as sample, sample() as box:
            environments = await kind.sample_init("other", other, {})
            assert not (await environments["default"].exec(["test", "-d", "/data"])).success
            await kind.sample_cleanup("other", other, environments, False)
            await kind.task_cleanup("other", other, True)
            assert (await box.exec(["test", "-d", "/data"])).success

    asyncio.run(main())


def test_a_bash_session_keeps_its_shell(tmp_path, monkeypatch):
    @solver
    def type_twice():
        async def solve(state, generate):
            shell = bash_session()
            await shell(action="type_submit", input="x=6")
            state.output.completion = await shell(action="type_submit", input="echo is$((x * 7))")
            while not re.search(r"is\d+\s", state.output.completion):
                state.output.completion += await shell(action="read")
            return state

        return solve

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    typing = inspect_ai.Task(solver=type_twice(), sandbox=util.SandboxEnvironmentSpec("stockade", config()))
    [log] = inspect_ai.eval(typing, model="mockllm/model", display="none", time_limit=WAIT_TIMEOUT)
    assert log.status == "success", log.error
    assert "is42" in log.samples[0].output.completion


@pytest.mark.parametrize("place", ["as written", "configured", "service"])
def test_the_manual_in_an_evaluation(place, serve, keys, tmp_path, monkeypatch):
    def model(messages, *_):
        if messages[-1].role == "tool":
            output = ModelOutput.from_content("mockllm/model", messages[-1].text)
        else:
            output = ModelOutput.for_tool_call(
                "mockllm/model", "bash", {"command": "wc -l <data.txt; whoami"}
            )
        # Without this, the mock model would download a tokenizer to count with.
        output.usage = ModelUsage()
        return output

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("STOCKADE_API_KEY", keys["key"])
    monkeypatch.chdir(tmp_path)
    [snippet] = snippets("docs/guides/inspect.md")
    (tmp_path / "counting.py").write_text(snippet)
    sandbox = None
    if place == "configured":
        sandbox = util.SandboxEnvironmentSpec("stockade", config(policy="default"))
    elif place == "service":
        sandbox = ("stockade", serve())
    mock = get_model("mockllm/model", custom_outputs=model, memoize=False)
    [log] = inspect_ai.eval("counting.py", model=mock, sandbox=sandbox, epochs=3, display="none")
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert [sample.output.completion for sample in log.samples] == ["3\nsandbox\n"] * 3
    assert read_eval_log(log.location).eval.sandbox == log.eval.sandbox
