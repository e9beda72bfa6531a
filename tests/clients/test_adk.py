"""The Google ADK executor, under a real runner whose model follows a script."""

import asyncio
import base64
import copy
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.adk.agents import LlmAgent
from google.adk.artifacts import FileArtifactService
from google.adk.code_executors.code_execution_utils import CodeExecutionInput, File
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types
from support import HOST, science_venv, snippets, wait_until

import stockade
from stockade.adk import StockadeCodeExecutor

CSV = b"city,sales\nOslo,40\nLima,2\n"
OK, FAILED = types.Outcome.OUTCOME_OK, types.Outcome.OUTCOME_FAILED


class Scripted(BaseLlm):
    model: str = "scripted"
    steps: list[str]
    heard: list[str]

    async def generate_content_async(self, llm_request, stream=False):
        self.heard.append("".join(part.text or "" for part in llm_request.contents[-1].parts))
        text = f"```python\n{self.steps.pop(0)}\n```" if self.steps else "Done."
        yield LlmResponse(content=types.Content(role="model", parts=[types.Part(text=text)]))


class Chat:
    def __init__(self, executor=None, agent=None):
        self.agent = agent or LlmAgent(name="analyst", code_executor=executor)
        self.runner = InMemoryRunner(self.agent, app_name="app")
        self.runner.auto_create_session = True

    def say(self, *steps, user="ann", parts=()):
        """For each execution, its outcome and the text that the model then got."""

        async def events():
            message = types.Content(role="user", parts=[types.Part(text="Go."), *parts])
            return [
                one async for one in self.runner.run_async(user_id=user, session_id="s", new_message=message)
            ]

        self.agent.model = model = Scripted(steps=list(steps), heard=[])
        found = [part for event in asyncio.run(events()) if event.content for part in event.content.parts]
        outcomes = [part.code_execution_result.outcome for part in found if part.code_execution_result]
        return list(zip(outcomes, model.heard[-len(outcomes) :], strict=True))

    def artifacts(self):
        async def load():
            service, scope = (
                self.runner.artifact_service,
                {"app_name": "app", "user_id": "ann", "session_id": "s"},
            )
            names = await service.list_artifact_keys(**scope)
            return {name: (await service.load_artifact(filename=name, **scope)).inline_data for name in names}

        return asyncio.run(load())


@pytest.fixture(scope="module")
def science():
    with stockade.Client(venv=science_venv(), limits={"timeout": 120}, **HOST) as client:
        yield client


@pytest.fixture
def client():
    with stockade.Client(limits={"memory": "128MiB"}, **HOST) as client:
        yield client


def step(executor, code, id=None, files=()):
    return executor.execute_code(None, CodeExecutionInput(code, list(files), id))


def test_a_csv_is_loaded_used_and_plotted(science):
    chat = Chat(StockadeCodeExecutor(client=science, optimize_data_file=True))
    explored, loaded, used, plotted = chat.say(
        "sales = pd.read_csv('data_1_2.csv')",
        "print(sales.sales.sum(), len(data_1_2))",
        "import matplotlib.pyplot as plt\nsales.plot.bar(x='city')\nplt.show()",
        parts=[types.Part.from_bytes(data=CSV, mime_type="text/csv")],
    )
    assert [explored[0], loaded[0], used[0], plotted[0]] == [OK] * 4
    assert "Total rows: 2" in explored[1] and "42 2\n" in used[1]
    [(name, image)] = chat.artifacts().items()
    assert name in plotted[1] and image.mime_type == "image/png" and image.data.startswith(b"\x89PNG")


def test_an_exception_a_timeout_and_a_warning_reach_the_model(client):
    chat = Chat(StockadeCodeExecutor(client=client, stateful=True, timeout_seconds=2))
    raised, warned, timed_out, after = chat.say(
        "x = 42\nprint('so far')\n1 / 0",
        "import warnings\nwarnings.warn('mind the gap')\nprint('fine')",
        "print('looping')\nwhile True: pass",
        "x",
    )
    assert raised[0] == FAILED and "so far" in raised[1] and "ZeroDivisionError" in raised[1]
    assert warned[0] == OK and "fine" in warned[1] and "mind the gap" in warned[1]
    assert timed_out[0] == FAILED and all(
        text in timed_out[1] for text in ("looping", "timed out", "are kept")
    )
    assert after[0] == OK and "42" in after[1] and "Note" not in after[1]


@pytest.mark.parametrize(
    ("code", "said"), [("y = b'x' * (512 << 20)", "out of memory"), ("import os; os._exit(0)", "ended")]
)
def test_the_model_is_told_of_lost_state(client, code, said):
    chat = Chat(StockadeCodeExecutor(client=client, stateful=True))
    _, lost, after = chat.say("x = 1", code, "print('x' in dir())")
    assert lost[0] == FAILED and said in lost[1] and "variables and imports are gone" in lost[1]
    assert after[0] == OK and "False" in after[1]


def test_the_model_is_told_of_state_that_was_lost_between_steps(client):
    chat = Chat(StockadeCodeExecutor(client=client, stateful=True))
    chat.say("import os\nopen('/tmp/pid', 'w').write(str(os.getpid()))")
    assert client.sandboxes()[0].exec("p=$(cat /tmp/pid); kill -9 $p; while [ -e /proc/$p ]; do :; done").ok
    [(outcome, heard)] = chat.say("print('os' in dir())")
    assert outcome == OK and "False" in heard and "had ended before this step" in heard


def test_stateless_steps_share_nothing(client):
    executor = StockadeCodeExecutor(client=client)
    assert not step(executor, "x = 1; open('/tmp/a', 'w'); open('b', 'w')", "same").stderr
    look = "import os; print('x' in dir(), os.path.exists('/tmp/a'), os.listdir())"
    assert step(executor, look, "same").stdout == "False False []\n"
    assert client.sandboxes() == []


def test_conversations_are_separate_and_the_longest_idle_makes_room(client):
    chat = Chat(StockadeCodeExecutor(client=client, stateful=True, max_conversations=2))
    for user in ("ann", "bob", "cat"):
        [(_, heard)] = chat.say(f"print('name' in dir()); name = '{user}'", user=user)
        assert "False" in heard and "Note" not in heard
    assert len(client.sandboxes()) == 2
    assert "'bob'" in chat.say("name", user="bob")[0][1]
    [(outcome, heard)] = chat.say("name", user="ann")
    assert outcome == FAILED and "NameError" in heard and "earlier steps are gone" in heard


def test_conversations_run_at_once(client):
    executor = StockadeCodeExecutor(client=client, stateful=True)
    with ThreadPoolExecutor(8) as threads:
        count = "n = globals().get('n', 0) + 1; n"
        said = threads.map(lambda n: step(executor, count, str(n % 4)).stdout, range(12))
        assert sorted(said) == ["1\n"] * 4 + ["2\n"] * 4 + ["3\n"] * 4
    executor.close()
    assert client.sandboxes() == []


@pytest.mark.parametrize("cause", ["idle", "stopped by a service"])
def test_a_conversation_that_expired_starts_again_and_the_model_is_told(client, cause):
    idle = 0.2 if cause == "idle" else 600
    chat = Chat(StockadeCodeExecutor(client=client, stateful=True, idle_timeout_seconds=idle))
    chat.say("x = 1")
    if cause != "idle":
        client.sandboxes()[0].close()
    wait_until(lambda: not client.sandboxes())
    [(outcome, heard)] = chat.say("print('x' in dir())")
    assert outcome == OK and "False" in heard and "earlier steps are gone" in heard


def test_input_files(client):
    executor = StockadeCodeExecutor(client=client, stateful=True)
    files = [File("a.txt", base64.b64encode(b"one").decode()), File("in/b.bin", b"two")]
    first = step(executor, "print(open('a.txt').read(), open('in/b.bin').read())", "id", files)
    assert (first.stdout, first.output_files) == ("one two\n", [])
    changed = step(executor, "_ = open('a.txt', 'w').write('changed')", "id", files)
    assert changed.output_files == [File("a.txt", b"changed", "text/plain")]
    assert step(executor, "print(open('a.txt').read())", "id", files).stdout == "changed\n"
    assert "not base64" in step(executor, "1", "id", [File("c", "plain text!")]).stderr
    assert "did not run" in step(executor, "1", "id", [File("/usr/c", b"")]).stderr
    assert "surrogate" in step(executor, "'\ud800'", "id").stderr


def test_the_code_cannot_misuse_or_break_the_artifact_service(client, tmp_path):
    chat = Chat(StockadeCodeExecutor(client=client))
    chat.runner.artifact_service = FileArtifactService(tmp_path)
    names = ["user:a", " user:b", "..\\c", "metadata.json", "Versions.", "new\nline", "good.csv", "empty"]
    code = f"for name in {names}: open(name, 'w').write(name * (name != 'empty'))\n"
    [(outcome, heard)] = chat.say(code + "_ = open('sparse', 'w').truncate(1 << 40)")
    assert outcome == OK and heard.count("cannot name an artifact") == 6 and "at most 32 MiB" in heard
    assert {name: file.data for name, file in chat.artifacts().items()} == {
        "good.csv": b"good.csv",
        "empty": b"",
    }
    chat.runner.artifact_service = None
    assert "no artifact service" in chat.say("open('a', 'w').close()")[0][1]


def test_output_and_artifacts_are_bounded(client):
    result = step(
        StockadeCodeExecutor(client=client), "for n in range(50): open(f'f{n}', 'w'); print(n, 'x' * 9999)"
    )
    assert len(result.output_files) == 32 and len(result.stdout) < 21_000
    assert result.stdout.startswith("0 x") and "truncated" in result.stdout and "only 32" in result.stdout


def test_file_names_cannot_flood_the_model(client):
    executor = StockadeCodeExecutor(client=client, max_output_chars=100)
    refused = step(executor, "for n in range(20): open(str(n) + '\\1' * 250, 'w')").stdout
    assert len(refused) < 4500 and "cannot name an artifact" in refused and "more files" in refused
    saved = step(executor, "for n in range(30): open(str(n) + 'x' * 250, 'w')\n1 / 0").stderr
    assert len(saved) < 1000 and "saved as artifacts" in saved


def test_code_that_locks_its_folder_does_not_end_the_agent(client):
    executor = StockadeCodeExecutor(client=client, stateful=True)
    step(executor, "import os; os.chmod('.', 0); os._exit(0)", "id")
    assert "Permission denied" in step(executor, "1", "id").stderr


def test_the_manual_and_an_engine_that_is_killed():
    [snippet], names = snippets("docs/guides/google-adk.md"), {}
    exec(snippet, names)  # noqa: S102
    chat, executor = Chat(agent=names["root_agent"]), names["root_agent"].code_executor
    assert "42" in chat.say("x = 6", "x * 7")[1][1]
    assert copy.deepcopy(executor).timeout_seconds == 60
    engine = executor._conversations._own_client._link.engine
    os.kill(engine._process.pid, signal.SIGKILL)
    wait_until(lambda: not engine.is_running)
    [(outcome, heard)] = chat.say("1")
    assert outcome == OK and "earlier steps are gone" in heard
    executor.close()
