"""The changes that wait for review, through the `stockade changes` command.

No client, sandbox or result can apply any, so neither can an agent that has those as its tools.
"""

import json
import os
import subprocess
from collections.abc import Sequence
from typing import Any, Literal

from . import _results
from ._engine import as_flags, find_binary
from ._errors import InvalidRequestError, UnavailableError, from_envelope, invalid_argument
from ._options import StrPath, as_str
from ._results import Changes


class ChangeStore:
    """This user's held-back changes, from any local client or from the command. Its calls block.

    Each of `paths` is relative to the reviewed folder, and stands for all that is beneath it. `None` is all.

    Args:
        without: As for a `Client`.
        cgroup_parent: As for a `Client`.
    """

    def __init__(
        self, *, without: Sequence[Literal["cgroup", "landlock"]] = (), cgroup_parent: StrPath | None = None
    ) -> None:
        options = {"without": without} | ({} if cgroup_parent is None else {"cgroup_parent": cgroup_parent})
        self._flags = as_flags(options, {})

    def list(self) -> Sequence[Changes]:
        """Every set that has changes left, oldest first."""
        return [_results.changes(data) for data in self._call("list")]

    def diff(self, id: str, paths: Sequence[StrPath] | None = None) -> str:
        """A unified diff for a person, with its control characters escaped."""
        return str(self._call("show", as_str("id", id), *_as_paths(paths))["diff"])

    def apply(self, id: str, paths: Sequence[StrPath] | None = None) -> Changes:
        """Makes these changes on the host and returns them. If the host has changed one, it raises `ConflictError`."""
        return _results.changes(self._call("apply", as_str("id", id), *_as_paths(paths)))

    def discard(self, id: str) -> None:
        """Deletes what is left of a set."""
        self._call("discard", as_str("id", id))

    def _call(self, verb: str, *arguments: str) -> Any:
        command = [find_binary(), "changes", verb, "--json", *self._flags, "--", *arguments]
        try:
            ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        except (OSError, ValueError) as error:
            raise InvalidRequestError(f"cannot run stockade changes with these arguments: {error}") from error
        try:
            answer = json.loads(ended.stdout)
        except ValueError:
            said = ended.stderr[:2000].decode(errors="replace").strip()
            raise UnavailableError(f"stockade changes ended with {ended.returncode}: {said}") from None
        if ended.returncode:
            raise from_envelope(answer)
        return answer


def _as_paths(paths: object) -> list[str]:
    if paths is None:
        return []
    # A filter that has matched nothing must not apply everything.
    if isinstance(paths, str | bytes) or not isinstance(paths, Sequence) or not paths:
        raise invalid_argument("paths", "give a list with at least one path, or None for all")
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise invalid_argument("paths", "give strings or paths")
    return [os.fsdecode(path) for path in paths]
