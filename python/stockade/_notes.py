"""A result's notes as lines for a model, which sees only text."""

from ._results import Cell, Result

_MAX_DENIALS = 8


def note_lines(outcome: Cell | Result) -> list[str]:
    """Each has no full stop at its end."""
    if outcome.notes:
        return [f"{note.text}. {note.advice}" if note.advice else note.text for note in outcome.notes]
    # An older service sends no notes, so its facts are passed on as they are.
    limits = [*outcome.limits_hit, *(["CPU time"] if outcome.status == "cpu_limit" else [])]
    lines = [f"the {limit} limit was reached" for limit in limits]
    return lines + [f"the sandbox refused {denial.name}" for denial in outcome.denials[:_MAX_DENIALS]]
