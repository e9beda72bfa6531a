"""Limits and refusals, in words for a model that sees only text."""

from ._results import Cell, Result

_LIMITS = {
    "memory": "a process was killed at the memory limit. Work on less data at a time",
    "processes": "the limit on processes and threads was reached. Start fewer at once",
    "disk": "the disk is full. Remove some files",
}
_MAX_DENIALS = 5


def reasons(outcome: Cell | Result) -> list[str]:
    """What may explain a failure."""
    found = [_LIMITS[name] for name in outcome.limits_hit if name in _LIMITS]
    if outcome.status == "cpu_limit":
        found.append("it was killed at the limit on CPU time")
    for denial in outcome.denials[:_MAX_DENIALS]:
        what = "a connection to" if denial.kind == "network" else "the system call"
        found.append(f"the sandbox refused {what} {denial.name}, and will again")
    return found
