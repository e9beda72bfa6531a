"""Turns IPython's magics and shell commands into calls of Python, each on the line where it was."""

from __future__ import annotations

import contextlib
import re
import tokenize

TARGET = r"""\*?[^\W\d]\w*(?:\.\w+|\[(?:-?\w+|'\w*'|"\w*")\])*"""
ESCAPE = r"!!?(?!=)|%%?[A-Za-z_]\w*|pip(?=[ \t]+(?:install|uninstall|list|show|freeze)\b)"
MAGIC = re.compile(rf"([ \t]*)({TARGET}(?:[ \t]*,[ \t]*{TARGET})*[ \t]*=[ \t]*)?({ESCAPE})(.*)")
CELL_MAGIC = re.compile(r"[ \t]*(%%[A-Za-z_]\w*)(.*)")


def translate(lines: list[str]) -> list[str]:
    """Returns as many lines as it is given."""
    first = next((n for n, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), None)
    if first is not None and (magic := CELL_MAGIC.match(lines[first])):
        body = lines[first + 1 :]
        call = f"__magic__({magic[1]!r}, {magic[2].strip()!r}, {''.join(body)!r})\n"
        return [*lines[:first], call, *["\n"] * len(body)]
    return Translation(lines).finish() if any(map(MAGIC.match, lines)) else lines


class Translation:
    """Feeds Python's own tokenizer, which tells whether a line starts a statement or continues one."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = list(lines)
        self.read = 0
        # The index of the last line that is known to come after a whole statement.
        self.start = 0

    def finish(self) -> list[str]:
        is_in_statement = False
        # The compiler reports such an error better.
        with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
            for token in tokenize.generate_tokens(self.next_line):
                if token.type == tokenize.NEWLINE or (token.type == tokenize.NL and not is_in_statement):
                    is_in_statement, self.start = False, token.start[0]
                elif token.type != tokenize.COMMENT:
                    is_in_statement = True
        return self.lines

    def next_line(self) -> str:
        at = self.read
        if at == len(self.lines):
            return ""
        self.read += 1
        if at == self.start and (magic := MAGIC.match(self.lines[at])):
            indent, targets, name, rest = magic.groups("")
            parts, last = [rest], at
            while parts[-1].endswith("\\") and last + 1 < len(self.lines):
                last += 1
                parts[-1:] = [parts[-1][:-1], self.lines[last].rstrip("\n")]
                self.lines[last] = "\n"
            name = "%pip" if name == "pip" else "!!" if targets and name == "!" else name
            self.lines[at] = f"{indent}{targets}__magic__({name!r}, {''.join(parts).strip()!r})\n"
        return self.lines[at]
