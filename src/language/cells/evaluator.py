"""Compiles and runs a cell's code, with top-level await and the value of its last expression."""

from __future__ import annotations

import ast
import io
import linecache
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    import asyncio
    from collections.abc import Mapping
    from typing import Any

CO_COROUTINE = 0x80
CO_FUTURE_ANNOTATIONS = 0x1000000


class Evaluator:
    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables = variables
        self.flags: int = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.loop: asyncio.AbstractEventLoop | None = None

    def run(self, name: str, code: str, scope: Mapping[str, Any] | None = None) -> Any:
        """`code` is the cell called `name`, or a part of it on the same lines."""
        statements, expression = self.compile(name, code)
        self.finish(statements, scope)
        return self.finish(expression, scope) if expression else None

    def compile(self, name: str, code: str) -> tuple[types.CodeType, types.CodeType | None]:
        """Returns the statements, and apart from them a last expression whose value is to be shown."""
        tree, lines = self.parse(name, io.StringIO(code, newline=None).readlines())
        last = tree.body[-1] if tree.body else None
        shown = last.value if isinstance(last, ast.Expr) and not is_silenced(last, lines) else None
        point_at_whole_lines(tree, lines, linecache.getlines(name))
        if shown:
            tree.body.pop()
        statements = compile(tree, name, "exec", self.flags, dont_inherit=True)
        self.flags |= statements.co_flags & CO_FUTURE_ANNOTATIONS
        if not shown:
            return statements, None
        return statements, compile(ast.Expression(shown), name, "eval", self.flags, dont_inherit=True)

    def parse(self, name: str, lines: list[str]) -> tuple[ast.Module, list[str]]:
        """Only what is not Python is searched for magics, so that Python is never changed."""
        try:
            return self.tree(name, lines), lines
        except SyntaxError:
            from .syntax import translate

            translated = translate(unindented(lines))
            if translated == lines:
                raise
        try:
            return self.tree(name, translated), translated
        except SyntaxError as error:
            at = (error.lineno or 0) - 1
            if 0 <= at < len(lines) and lines[at] != translated[at]:
                error.text, error.offset = lines[at], None
            raise

    def tree(self, name: str, lines: list[str]) -> ast.Module:
        tree = compile("".join(lines), name, "exec", self.flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        return tree

    def finish(self, code: types.CodeType, scope: Mapping[str, Any] | None = None) -> Any:
        result = eval(code, self.variables, scope)
        if not code.co_flags & CO_COROUTINE:
            return result
        # Only here, because it takes longer to import than all the rest.
        import asyncio

        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        if self.loop.is_running():
            result.close()
            raise RuntimeError(
                "a magic cannot await in a cell that awaits elsewhere: use %%time for the cell"
            )
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(result)
        try:
            return self.loop.run_until_complete(task)
        finally:
            if task.cancel():
                self.loop.run_until_complete(asyncio.wait([task]))


def unindented(lines: list[str]) -> list[str]:
    """As in IPython, a cell may be indented as a whole."""
    first = next((line for line in lines if line.strip()), "")
    indent = first[: len(first) - len(first.lstrip(" \t"))]
    # Python 3.8 has no `removeprefix`.
    return [line[len(indent) :] if line.startswith(indent) else line for line in lines]  # noqa: FURB188


def is_silenced(last: ast.stmt, lines: list[str]) -> bool:
    """Whether a semicolon follows. Columns count bytes."""
    line = lines[(last.end_lineno or 1) - 1].encode()
    return line[last.end_col_offset :].lstrip().startswith(b";")


def point_at_whole_lines(tree: ast.Module, lines: list[str], written: list[str]) -> None:
    """A traceback shows a line as it was written, where the columns of its translation mean nothing."""
    changed = {n: old.encode() for n, (new, old) in enumerate(zip(lines, written), 1) if new != old}
    for node in ast.walk(tree) if changed else ():
        if (
            isinstance(node, (ast.stmt, ast.expr))
            and node.lineno == node.end_lineno
            and node.lineno in changed
        ):
            line = changed[node.lineno]
            node.end_col_offset = len(line.rstrip())
            node.col_offset = node.end_col_offset - len(line.strip())
