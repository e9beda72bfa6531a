"""Shell commands in a cell: putting Python's values into them, and running them."""

from __future__ import annotations

import errno
import re
import shutil
import subprocess

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .interpreter import Interpreter

PIECE = re.compile(
    r"""(?P<shell>\\[$'"]|\$\{[^{}]*\}|\{[\d,]*\})"""
    r"|(?P<doubled>\$\$|\{\{|\}\})"
    r"|\$(?P<variable>[^\W\d]\w*(?:\.\w+)*)"
    r"|\{(?P<expression>[^{}]+)\}"
    r"""|(?P<quote>['"])"""
)


class UsageError(Exception):
    """A magic that does not exist, or that was given what it cannot use. IPython has the same name."""

    __module__ = "builtins"


class Lines(list):  # type: ignore[type-arg]
    """What `x = !command` gives, with the short names of IPython's SList."""

    l = property(list)
    n = property("\n".join)
    s = property(" ".join)


def expand(line: str, variables: dict[str, Any]) -> str:
    """Fills in `$name` and `{expression}`. If an expression fails, all braces are the command's own, as in JSON."""
    try:
        return substitute(line, variables, has_expressions=True)
    except Exception:  # noqa: BLE001 - any expression may be there
        return substitute(line, variables, has_expressions=False)


def substitute(line: str, variables: dict[str, Any], has_expressions: bool) -> str:
    quote = ""

    def replacement(piece: re.Match[str]) -> str:
        nonlocal quote
        if piece["quote"] and quote in ("", piece["quote"]):
            quote = "" if quote else piece["quote"]
        elif piece["doubled"] and (has_expressions or piece[0] == "$$"):
            return piece[0][0]
        elif piece["variable"] and quote != "'" and piece["variable"].split(".")[0] in variables:
            return attribute(piece["variable"], variables)
        elif (text := piece["expression"]) and not has_expressions:
            return "{" + PIECE.sub(replacement, text) + "}"
        elif text:
            # A lone name is never a builtin: awk has a {print} of its own.
            return str(variables[text] if text.isidentifier() else eval(text.strip(), variables))
        return piece[0]

    return PIECE.sub(replacement, line)


def attribute(path: str, variables: dict[str, Any]) -> str:
    """Follows the dots as far as they lead to data, so that `$name.txt` is a file's name."""
    name, *rest = path.split(".")
    value = variables[name]
    while rest and hasattr(value, rest[0]) and not callable(getattr(value, rest[0])):
        value = getattr(value, rest.pop(0))
    return ".".join([str(value), *rest])


def run(
    interpreter: Interpreter, script: str, *arguments: str, shell: str = "", **streams: Any
) -> subprocess.CompletedProcess[bytes]:
    shell = shell or ("bash" if shutil.which("bash") else "/bin/sh")
    interpreter.order.settle()
    try:
        done = subprocess.run([shell, "-c", "--", script, shell, *arguments], check=False, **streams)
    except OSError as error:
        if error.errno != errno.E2BIG:
            raise
        raise UsageError("the command exceeds 128 KiB: write it to a file, and run that") from None
    interpreter.order.settle()
    # It may have installed something that the next line imports.
    interpreter.site.refresh()
    interpreter.variables["_exit_code"] = done.returncode
    return done


def system(interpreter: Interpreter, command: str) -> None:
    """As in Jupyter, errors go to stdout, and a failure raises nothing."""
    run(interpreter, command, stderr=subprocess.STDOUT)


def output(interpreter: Interpreter, command: str) -> Lines:
    done = run(interpreter, command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return Lines(line.decode(errors="replace") for line in done.stdout.splitlines())
