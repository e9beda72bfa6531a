"""Run untrusted code in Linux sandboxes, on a private local engine or on a Stockade service."""

from ._async.client import AsyncClient
from ._async.processes import AsyncBackgroundProcess
from ._async.sandbox import AsyncForward, AsyncSandbox, AsyncSnapshot
from ._async.sessions import AsyncInterpreter, AsyncShell
from ._async.streams import AsyncCellStream, AsyncProcess, AsyncStream
from ._errors import (
    AlreadyExistsError,
    InternalError,
    InvalidPolicyError,
    InvalidRequestError,
    IsAFolderError,
    LanguageUnavailableError,
    LayerUnavailableError,
    NotAFolderError,
    NotEmptyError,
    NotExecutableError,
    NotFoundError,
    OverQuotaError,
    PermissionDeniedError,
    ProgramNotFoundError,
    StockadeError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)
from ._options import Limits
from ._results import (
    Address,
    Cell,
    CellError,
    Change,
    Chunk,
    Denial,
    Entry,
    Frame,
    Note,
    Output,
    Result,
    Rich,
)
from ._sync.client import Client
from ._sync.processes import BackgroundProcess
from ._sync.sandbox import Forward, Sandbox, Snapshot
from ._sync.sessions import Interpreter, Shell
from ._sync.streams import CellStream, Process, Stream

__all__ = [
    "Address",
    "AlreadyExistsError",
    "AsyncBackgroundProcess",
    "AsyncCellStream",
    "AsyncClient",
    "AsyncForward",
    "AsyncInterpreter",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncShell",
    "AsyncSnapshot",
    "AsyncStream",
    "BackgroundProcess",
    "Cell",
    "CellError",
    "CellStream",
    "Change",
    "Chunk",
    "Client",
    "Denial",
    "Entry",
    "Forward",
    "Frame",
    "InternalError",
    "Interpreter",
    "InvalidPolicyError",
    "InvalidRequestError",
    "IsAFolderError",
    "LanguageUnavailableError",
    "LayerUnavailableError",
    "Limits",
    "NotAFolderError",
    "NotEmptyError",
    "NotExecutableError",
    "NotFoundError",
    "Note",
    "Output",
    "OverQuotaError",
    "PermissionDeniedError",
    "Process",
    "ProgramNotFoundError",
    "Result",
    "Rich",
    "Sandbox",
    "Shell",
    "Snapshot",
    "StockadeError",
    "Stream",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
]
