"""The executor: which sandbox a step runs in, and what that is given first."""

import base64
import hashlib
from collections.abc import Sequence
from typing import Self

from google.adk.agents.invocation_context import InvocationContext
from google.adk.code_executors.base_code_executor import BaseCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionInput, CodeExecutionResult, File
from pydantic import ConfigDict, Field, PrivateAttr, model_validator

from .. import Cell, Client, Limits, Sandbox, StockadeError
from .._errors import invalid_argument
from . import _report
from ._conversations import Conversation, Conversations

_EXPIRED = "this is a new Python session. The variables, imports and files of earlier steps are gone"
_RESTARTED = "Python restarts for the next step. All variables and imports are gone, and files are kept"
_HAD_ENDED = "Python had ended before this step. Earlier variables and imports are gone, and files are kept"
# An error in one of these comes from the model's code or a user's file, so the model is told of it.
_MODEL_FIELDS = ("code", "body", "path", "cwd", "input_files")


class StockadeCodeExecutor(BaseCodeExecutor):
    """Runs an agent's Python in a sandbox, with figures and new files as artifacts."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    client: Client | None = Field(default=None, exclude=True)
    """For a policy or a service. Without it, a local engine starts with the first step."""
    packages: Sequence[str] = ()
    """For pip to install in each sandbox."""
    timeout_seconds: int | None = Field(default=None, gt=0)
    """For each step. Without it, the policy's."""
    idle_timeout_seconds: float = Field(default=1800, gt=0)
    """A stateful conversation's sandbox is stopped after this long with no step."""
    max_conversations: int = Field(default=64, gt=0)
    """Past this many sandboxes, the one that has been idle longest is stopped."""
    max_output_chars: int = Field(default=20_000, ge=100)
    """The model gets the start and the end of a longer output."""

    _conversations: Conversations = PrivateAttr(default_factory=Conversations)

    @model_validator(mode="after")
    def _keep_data_files(self) -> Self:
        """ADK loads a data file into a variable once, and tells the model that it is there."""
        if self.optimize_data_file and "stateful" not in self.model_fields_set:
            self.stateful = True
        return self

    def execute_code(
        self, invocation_context: InvocationContext, code_execution_input: CodeExecutionInput
    ) -> CodeExecutionResult:
        id = code_execution_input.execution_id if self.stateful else None
        with self._conversations.acquire(
            id, self.idle_timeout_seconds, self.max_conversations
        ) as conversation:
            notes = []
            if conversation.sandbox and not _is_alive(conversation.sandbox):
                conversation.end()
                notes.append(_EXPIRED)
            elif id is not None and not conversation.sandbox and _has_run_code(invocation_context):
                notes.append(_EXPIRED)
            sandbox = conversation.sandbox = conversation.sandbox or self._make_sandbox()
            try:
                cell = self._run(conversation, sandbox, code_execution_input)
            except StockadeError as error:
                if error.field not in _MODEL_FIELDS:
                    raise
                return CodeExecutionResult(stderr=". ".join([f"The code did not run: {error}", *notes]))
            if id is not None and cell.state_lost:
                notes.append(_HAD_ENDED if cell.exit_code is None else _RESTARTED)
            elif id is not None and cell.status == "timed_out":
                notes.append("the variables are kept")
            files = []
            if getattr(invocation_context, "artifact_service", True) is not None:
                files = _report.artifacts(cell, sandbox, notes)
            elif cell.files or any(rich.png or rich.jpeg for rich in cell.displays):
                # ADK would raise.
                notes.append("figures and files were not saved, because the runner has no artifact service")
            return _report.result(cell, files, notes, self.max_output_chars)

    def close(self) -> None:
        """Stops every conversation's sandbox, and the local engine if it started one."""
        self._conversations.close()

    def _make_sandbox(self) -> Sandbox:
        limits: Limits = {"timeout": self.timeout_seconds} if self.timeout_seconds else {}
        client = self.client or self._conversations.own_client(lambda: Client(limits=limits))
        return client.sandbox(packages=self.packages)

    def _run(self, conversation: Conversation, sandbox: Sandbox, step: CodeExecutionInput) -> Cell:
        for file in step.input_files:
            content = _content(file)
            digest = hashlib.sha256(content).digest()
            # ADK sends every file with every step, which would undo the code's changes to it.
            if conversation.inputs.get(file.name) != digest:
                sandbox.write_file(file.name, content)
                conversation.inputs[file.name] = digest
        return sandbox.interpreter().run(step.code, timeout=self.timeout_seconds)


def _content(file: File) -> bytes:
    if isinstance(file.content, bytes):
        return file.content
    try:
        return base64.b64decode("".join(file.content.split()), validate=True)
    except ValueError:
        raise invalid_argument(
            "input_files", f"the content of {file.name!r} is a str, but not base64"
        ) from None


def _is_alive(sandbox: Sandbox) -> bool:
    """A service stops idle sandboxes, and loses all of them in a restart."""
    try:
        sandbox.stat("/")
    except StockadeError as error:
        if error.field == "id" or (error.code == "unavailable" and sandbox._link.engine):
            return False
        raise
    return True


def _has_run_code(context: InvocationContext | None) -> bool:
    """Asks ADK's session, which survives a restart, so that ended conversations need not be remembered."""
    if context is None or context.agent is None:
        return False
    own = (event.content for event in context.session.events if event.author == context.agent.name)
    return any(part.code_execution_result for content in own if content for part in content.parts or ())
