"""The calls of a sandbox's shell and of its interpreters, with no I/O."""

from dataclasses import replace

from . import _results
from ._calls import EVENT_STREAM, Call, SandboxCalls, check_code, encode, ignore_body, without_none
from ._options import as_str
from ._results import Cell, Result


class InterpreterCalls:
    def __init__(self, sandbox: SandboxCalls, name: str | None) -> None:
        self._route = f"{sandbox._route}/python"
        self._query = {} if name is None else {"name": as_str("name", name)}

    def _run(self, code: str, *, timeout: float | str | None = None) -> Call[Cell]:
        """Runs a cell. Its variables stay for the next, also after an exception or a timeout."""
        body = without_none(code=check_code(code), timeout=timeout)
        return Call("POST", self._route, _results.cell, encode(body), self._query)

    def _stream(self, code: str, timeout: float | str | None) -> Call[Cell]:
        return replace(self._run(code, timeout=timeout), accept=EVENT_STREAM)

    def _reset(self) -> Call[None]:
        """Forgets all variables. The sandbox's files stay."""
        return Call("DELETE", self._route, ignore_body, query=self._query)


class ShellCalls:
    def __init__(self, sandbox: SandboxCalls) -> None:
        self._route = f"{sandbox._route}/shell"

    def _run(
        self, command: str, *, timeout: float | str | None = None, merge_output: bool = False
    ) -> Call[Result]:
        """Runs lines of Bash, after any that are running. A timeout interrupts them and keeps the shell."""
        body = without_none(command=as_str("command", command), timeout=timeout, merge_output=merge_output)
        return Call("POST", self._route, _results.result, encode(body | {"encoding": "base64"}))

    def _reset(self) -> Call[None]:
        """Kills the shell and its jobs. The next command starts a new one."""
        return Call("DELETE", self._route, ignore_body)
