"""A Stockade sandbox as the backend of LangChain's deepagents."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ._async.transport import send_once
from ._calls import Call
from ._errors import InvalidRequestError, StockadeError, TooLargeError, invalid_argument
from ._notes import note_lines
from ._options import as_str
from ._results import Result
from ._sync.sandbox import Sandbox
from ._sync.transport import send

__all__ = ["StockadeSandbox"]

# Well under the kernel's limit on one argument, MAX_ARG_STRLEN. A longer command goes through stdin.
_MAX_ARGUMENT = 100 << 10
_FILE_ERRORS = {
    "not_found": "file_not_found",
    "permission_denied": "permission_denied",
    "is_a_folder": "is_directory",
    "not_a_folder": "invalid_path",
    "invalid_request": "invalid_path",
}


class StockadeSandbox(BaseSandbox):
    """Runs an agent's commands and file tools in `sandbox`, which stays yours to close."""

    def __init__(self, sandbox: Sandbox) -> None:
        if not isinstance(sandbox, Sandbox):
            raise invalid_argument("sandbox", "give one from Client.sandbox(). It serves async agents too")
        self._sandbox = sandbox

    @property
    def id(self) -> str:
        return self._sandbox.id

    @property
    def workspace(self) -> str:
        """Where commands start. The file tools take absolute paths, so tell the model this one."""
        return self._sandbox.workspace

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Runs a line in a new Bash. Without `timeout`, or with 0, it has the policy's."""
        try:
            return _response(send(self._sandbox._link, self._call(command, timeout)))
        except (InvalidRequestError, TooLargeError) as error:
            return _refusal(error)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """As `execute`. Cancelling it kills the command."""
        try:
            return _response(await send_once(self._sandbox._link, self._call(command, timeout)))
        except (InvalidRequestError, TooLargeError) as error:
            return _refusal(error)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _call(self, command: str, timeout: int | None) -> Call[Result]:
        is_long = len(as_str("command", command).encode()) >= _MAX_ARGUMENT
        line, stdin = ('eval "$(cat)"', command) if is_long else (command, None)
        return self._sandbox._exec(line, stdin=stdin, timeout=timeout or None, merge_output=True)

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self._sandbox.write_file(_absolute(path), content)
        except StockadeError as error:
            return FileUploadResponse(path=path, error=self._file_error(error))
        return FileUploadResponse(path=path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path=path, content=self._sandbox.read_file(_absolute(path)))
        except StockadeError as error:
            return FileDownloadResponse(path=path, error=self._file_error(error))

    def _file_error(self, error: StockadeError) -> str:
        if error.code == "not_found":
            # This raises if what is missing is the sandbox.
            send(self._sandbox._link, self._sandbox._describe())
        return _FILE_ERRORS.get(error.code, str(error))


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise invalid_argument("path", "deepagents takes only absolute ones")
    return path


def _response(result: Result) -> ExecuteResponse:
    output = result.stdout
    # The file tools parse the output of commands that succeed, and leave nothing running.
    if not result.ok or any(note.key == "background" for note in result.notes):
        notes = "".join(f"[stockade: {line}]\n" for line in note_lines(result))
        output += f"\n{notes}" if notes and output and not output.endswith("\n") else notes
    return ExecuteResponse(output=output, exit_code=result.exit_code, truncated=result.stdout_truncated)


def _refusal(error: StockadeError) -> ExecuteResponse:
    """The model can correct these, such as a timeout over the policy's. An exception would end its run."""
    return ExecuteResponse(output=f"[stockade: {error}]\n", exit_code=126)
