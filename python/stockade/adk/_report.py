"""A cell as ADK takes it: text for the model, and files for the artifact service."""

import hashlib
import mimetypes

from google.adk.code_executors.code_execution_utils import CodeExecutionResult, File

from .. import Cell, Sandbox, StockadeError
from .._notes import note_lines

MAX_ARTIFACTS = 32
MAX_ARTIFACT_BYTES = 32 << 20
_MAX_NOTES = 12
_MAX_NOTE_CHARS = 300

_STATUS_NOTES = {
    "timed_out": "the code timed out and was stopped. Do less in one step",
    "memory_limit": "the code ran out of memory",
    "output_limit": "the code was killed at the output limit. Print less",
    "died": "the Python process ended",
}


def artifacts(cell: Cell, sandbox: Sandbox, notes: list[str]) -> list[File]:
    """The cell's images and files. `notes` gets a line for each that is left out."""
    found = _images(cell)
    bytes_left = MAX_ARTIFACT_BYTES - sum(len(image.content) for image in found)
    for name in cell.files:
        if len(found) >= MAX_ARTIFACTS:
            notes.append(f"only {MAX_ARTIFACTS} figures and files were saved as artifacts")
            break
        if not _is_valid_artifact_name(name):
            notes.append(f"{name!r} cannot name an artifact, so it was not saved. Give it another name")
            continue
        try:
            content = sandbox.read_file(name, limit=max(bytes_left, 0))
        except StockadeError as error:
            why = (
                f"one step saves at most {MAX_ARTIFACT_BYTES >> 20} MiB" if error.field == "limit" else error
            )
            notes.append(f"{name!r} was not saved as an artifact: {why}")
            continue
        bytes_left -= len(content)
        found.append(File(name, content, _mime_type(name, content)))
    return found


def _mime_type(name: str, content: bytes) -> str:
    # For a.csv.gz, `kind` is the type of the decompressed file.
    kind, compression = mimetypes.guess_type(name)
    # ADK takes an empty octet stream to mean a deleted artifact.
    return "text/plain" if not content else kind if kind and not compression else "application/octet-stream"


def _images(cell: Cell) -> list[File]:
    """Named by their content, so that none becomes a version of an earlier one."""
    images = {}
    for rich in (*cell.displays, *([cell.value] if cell.value else [])):
        if content := rich.png or rich.jpeg:
            form = "png" if rich.png else "jpeg"
            name = f"figure-{hashlib.sha256(content).hexdigest()[:8]}.{form}"
            images[name] = File(name, content, f"image/{form}")
    return list(images.values())[:MAX_ARTIFACTS]


def _is_valid_artifact_name(name: str) -> bool:
    """`user:` would reach the user's other sessions, and ADK's stores raise on the rest."""
    parts = [part.rstrip(" .") for part in name.casefold().split("/")]
    is_plain = name.isprintable() and not set(name) & set(":\\") and len(name.encode()) <= 255
    is_unreserved = name == name.strip() and not {"", "versions"} & set(parts)
    return is_plain and is_unreserved and parts[-1] != "metadata.json"


def result(cell: Cell, files: list[File], notes: list[str], max_chars: int) -> CodeExecutionResult:
    """ADK takes any stderr for a failure and then hides stdout, so all text goes to one of them."""
    shown = [*cell.displays, *([cell.value] if cell.value else [])]
    pieces = [cell.stdout, *(rich.text for rich in shown if not (rich.png or rich.jpeg)), cell.stderr]
    outcome = []
    if not cell.ok:
        pieces.append(cell.error.traceback if cell.error else "")
        outcome = [_STATUS_NOTES[cell.status]] if cell.status in _STATUS_NOTES else []
        outcome += note_lines(cell)
        if files:
            outcome.append(f"saved as artifacts: {', '.join(file.name for file in files)}")
    if cell.truncated:
        outcome.append("some output was too large and was cut")
    if len(notes) > _MAX_NOTES:
        notes = [*notes[: _MAX_NOTES - 1], "more files were not saved as artifacts"]
    # The code chooses the names of files and hosts in these.
    lines = "".join(f"Note: {_truncate_middle(note, _MAX_NOTE_CHARS)}.\n" for note in [*notes, *outcome])
    text = _truncate_middle(
        "".join(piece if piece.endswith("\n") else piece + "\n" for piece in pieces if piece), max_chars
    )
    if cell.ok:
        return CodeExecutionResult(stdout=text + lines, output_files=files, exit_code=0)
    return CodeExecutionResult(stderr=text + lines or "The code failed.", output_files=files, exit_code=1)


def _truncate_middle(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    half = max_chars // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half} characters truncated ...]\n{text[-half:]}"
