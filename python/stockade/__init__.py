"""Run untrusted code in Linux sandboxes, on a private local engine or on a Stockade service."""

from ._async import AsyncClient, AsyncInterpreter, AsyncProcess, AsyncSandbox, AsyncSnapshot, AsyncStream
from ._errors import StockadeError
from ._options import Limits
from ._results import Cell, CellError, Change, Chunk, Denial, Entry, Frame, Result, Rich
from ._sync import Client, Interpreter, Process, Sandbox, Snapshot, Stream

__all__ = [
    "AsyncClient",
    "AsyncInterpreter",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncSnapshot",
    "AsyncStream",
    "Cell",
    "CellError",
    "Change",
    "Chunk",
    "Client",
    "Denial",
    "Entry",
    "Frame",
    "Interpreter",
    "Limits",
    "Process",
    "Result",
    "Rich",
    "Sandbox",
    "Snapshot",
    "StockadeError",
    "Stream",
]
