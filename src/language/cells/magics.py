"""The magics of IPython that are in common use."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import runpy
import shlex
import subprocess
import sys
import tempfile
import time
import timeit
import types

from . import autoreload, commands
from .commands import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from .interpreter import Interpreter

MAGICS: dict[str, Callable[[Call], object]] = {}
# A requirement such as numpy>=2, which the shell would take for a redirection.
BOUNDED_REQUIREMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)[A-Za-z][\w.,=!~\[\]-]*[<>]=?\d\S*""")
TIMEIT_OPTION = re.compile(r"-([nr])\s*([1-9]\d*)\s*")


class Call:
    """One use of a magic."""

    def __init__(
        self, interpreter: Interpreter, frame: types.FrameType, name: str, arguments: str, body: str
    ) -> None:
        self.interpreter, self.frame = interpreter, frame
        self.name, self.arguments, self.body = name, arguments, body

    def variables(self) -> dict[str, Any]:
        return {**self.frame.f_globals, **self.frame.f_locals}

    def expanded(self) -> str:
        return commands.expand(self.arguments, self.variables())

    def words(self) -> list[str]:
        """The arguments as a shell would split them, up to a comment."""
        lexer = shlex.shlex(self.expanded(), posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        words = []
        try:
            for word in lexer:
                if word == "#":
                    break
                words.append(word)
        except ValueError:
            raise UsageError(f"{self.name} has an unclosed quote") from None
        return words

    def code(self) -> str:
        """A cell magic's body or a line magic's arguments, after enough empty lines to keep its line numbers."""
        if self.name.startswith("%%"):
            return "\n" * self.frame.f_lineno + self.body
        return "\n" * (self.frame.f_lineno - 1) + self.arguments

    def run_code(self) -> object:
        return self.interpreter.evaluator.run(self.frame.f_code.co_filename, self.code(), self.frame.f_locals)

    def misuse(self, usage: str) -> UsageError:
        return UsageError(
            f"{self.name} cannot use {self.arguments[:200]!r}. Write: {self.name} {usage}".strip()
        )


def call(use: Call, has_body: bool) -> object:
    if use.name not in MAGICS:
        raise UsageError(
            f"there is no magic {use.name}. These exist: {names()}. !command runs a shell command"
        )
    if use.name.startswith("%%") and not has_body:
        raise UsageError(f"{use.name} has to be the first line of its cell")
    return MAGICS[use.name](use)


def names() -> str:
    return " ".join(
        sorted((name for name in MAGICS if name[0] == "%"), key=lambda name: (name[1] == "%", name))
    )


def magic(*aliases: str) -> Callable[[Callable[[Call], object]], None]:
    return lambda function: MAGICS.update(dict.fromkeys(aliases, function))


@magic("%lsmagic")
def list_magics(use: Call) -> None:
    print(names())


@magic("!")
def system(use: Call) -> None:
    commands.system(use.interpreter, use.expanded())


@magic("!!")
def output(use: Call) -> object:
    return commands.output(use.interpreter, use.expanded())


@magic("%cat", "%cp", "%ls", "%mkdir", "%mv", "%rm")
def alias(use: Call) -> None:
    commands.system(use.interpreter, f"{use.name[1:]} {use.expanded()}")


@magic("%pip")
def pip(use: Call) -> None:
    arguments = BOUNDED_REQUIREMENT.sub(lambda word: word[1] or shlex.quote(word[0]), use.expanded())
    commands.system(use.interpreter, f"{shlex.quote(sys.executable)} -m pip {arguments}")


@magic("%%bash", "%%sh")
def script(use: Call) -> None:
    words = use.words()
    arguments = [word for word in words if word != "--no-raise-error"]
    if arguments[:1] not in ([], ["-s"]):
        raise use.misuse("[--no-raise-error] [-s ARGUMENT...]")
    done = commands.run(use.interpreter, use.code(), *arguments[1:], shell=use.name[2:])
    if done.returncode and arguments == words:
        raise subprocess.CalledProcessError(done.returncode, use.name)


@magic("%cd")
def change_folder(use: Call) -> None:
    words, before = use.words(), None
    folder = " ".join(word for word in words if word != "-q") or "~"
    with contextlib.suppress(FileNotFoundError):
        before = os.getcwd()
    os.chdir(os.environ.get("OLDPWD", ".") if folder == "-" else os.path.expanduser(folder))
    os.environ.update(PWD=os.getcwd(), OLDPWD=before or os.getcwd())
    if "-q" not in words:
        print(os.getcwd())


@magic("%pwd")
def current_folder(use: Call) -> str:
    return os.getcwd()


@magic("%env", "%set_env")
def environment(use: Call) -> object:
    if not use.arguments:
        return dict(os.environ)
    name, *value = re.split(r"\s*=\s*|\s+", use.expanded(), maxsplit=1)
    if not name:
        raise use.misuse("NAME=VALUE")
    if value:
        os.environ[name] = value[0]
        print(f"env: {name}={value[0]}")
        return None
    if name not in os.environ:
        raise UsageError(f"the environment has no variable {name}")
    return os.environ[name]


@magic("%%writefile", "%%file")
def write_file(use: Call) -> None:
    words = use.words()
    paths = [word for word in words if word not in ("-a", "--append")]
    if len(paths) != 1:
        raise use.misuse("[-a] PATH")
    path, appends = os.path.expanduser(paths[0]), paths != words
    verb = "Writing" if not os.path.exists(path) else "Appending to" if appends else "Overwriting"
    with open(path, "a" if appends else "w", encoding="utf-8") as file:
        file.write(use.body if use.body.endswith("\n") or not use.body else use.body + "\n")
    print(verb, path)


@magic("%run")
def run_file(use: Call) -> None:
    words = use.words()
    if not words or words[0].startswith("-"):
        raise use.misuse("FILE [ARGUMENT...]")
    path = words[0] if os.path.exists(words[0]) or words[0].endswith(".py") else words[0] + ".py"
    argv, folder, defined = sys.argv, os.path.dirname(os.path.abspath(path)), {}
    sys.argv = [path, *words[1:]]
    sys.path.insert(0, folder)
    try:
        defined = runpy.run_path(path, run_name="__main__")
    except SystemExit as error:
        if error.code:
            raise
    finally:
        sys.argv = argv
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
    use.interpreter.variables.update(item for item in defined.items() if not item[0].startswith("__"))


@magic("%time", "%%time")
def time_once(use: Call) -> object:
    if use.name == "%%time" and use.words():
        raise use.misuse("")
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
    try:
        return use.run_code()
    finally:
        wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
        user, kernel = after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime
        print(f"CPU times: user {duration(user)}, sys: {duration(kernel)}, total: {duration(user + kernel)}")
        print(f"Wall time: {duration(wall)}")


@magic("%timeit", "%%timeit")
def time_often(use: Call) -> None:
    counts, rest = {"n": 0, "r": 7}, use.arguments
    while option := TIMEIT_OPTION.match(rest):
        counts[option[1]], rest = int(option[2]), rest[option.end() :]
    setup, code = (rest, use.body) if use.name == "%%timeit" else ("", rest)
    if not code.strip() or rest.startswith("-"):
        raise use.misuse("[-n LOOPS] [-r RUNS] CODE")
    timer = timeit.Timer(code, setup or "pass", globals=use.variables())
    loops, runs = counts["n"] or timer.autorange()[0], counts["r"]
    times = [total / loops for total in timer.repeat(runs, loops)]
    mean = sum(times) / runs
    deviation = (sum((each - mean) ** 2 for each in times) / runs) ** 0.5
    print(
        f"{duration(mean)} ± {duration(deviation)} per loop (mean ± std. dev. of {runs} runs, {loops:,} loops each)"
    )


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if seconds >= size:
            return f"{float(f'{seconds / size:.3g}'):g} {unit}"
    return "0 ns"


class Captured:
    """What %%capture kept from the cell's result."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.stdout = self.stderr = ""
        self.outputs: list[tuple[str, list[tuple[bytes, bytes]]]] = []
        self._interpreter = interpreter

    def show(self) -> None:
        sys.stdout.write(self.stdout)
        sys.stderr.write(self.stderr)
        for shown in self.outputs:
            self._interpreter.show(*shown)

    @contextlib.contextmanager
    def _taking(self, fd: int, stream: str) -> Iterator[None]:
        """Replaces the descriptor, so that it takes what child processes write too."""
        self._interpreter.order.settle()
        with tempfile.TemporaryFile() as file, open(os.dup(fd), "wb") as original:
            try:
                os.dup2(file.fileno(), fd)
                yield
            finally:
                self._interpreter.order.settle()
                os.dup2(original.fileno(), fd)
                file.seek(0)
                setattr(self, stream, file.read().decode(errors="replace"))


@magic("%%capture")
def capture(use: Call) -> None:
    words, interpreter, captured = use.words(), use.interpreter, Captured(use.interpreter)
    targets = [word for word in words if word not in ("--no-stdout", "--no-stderr", "--no-display")]
    if len(targets) > 1 or not all(map(str.isidentifier, targets)):
        raise use.misuse("[--no-stdout] [--no-stderr] [--no-display] [NAME]")
    interpreter.variables.update(dict.fromkeys(targets, captured))
    with contextlib.ExitStack() as stack:
        for fd, stream in ((1, "stdout"), (2, "stderr")):
            if f"--no-{stream}" not in words:
                stack.enter_context(captured._taking(fd, stream))
        if "--no-display" not in words:
            stack.callback(setattr, interpreter, "captured", interpreter.captured)
            interpreter.captured = captured.outputs
        if (value := use.run_code()) is not None:
            interpreter.display(value)
        interpreter.show_figures()


@magic("%%html", "%%markdown")
def markup(use: Call) -> None:
    use.interpreter.display({"text/plain": use.body, f"text/{use.name[2:]}": use.body}, raw=True)


@magic("%matplotlib")
def matplotlib(use: Call) -> None:
    """Figures are always shown as with `inline`."""


@magic("%config")
def configure(use: Call) -> None:
    print("%config has no effect in this interpreter", file=sys.stderr)


@magic("%load_ext", "%reload_ext")
def load_extension(use: Call) -> None:
    if use.words() != ["autoreload"]:
        raise UsageError(f"there is no extension {use.arguments[:200]!r}. The only one is autoreload")


@magic("%autoreload")
def reload_changed(use: Call) -> None:
    mode = " ".join(use.words())
    if mode not in ("", "now", "0", "off", "2", "all", "3", "complete"):
        raise use.misuse("[0|2]")
    if mode in ("0", "off"):
        use.interpreter.before_cell = None
        return
    autoreload.reload_changed()
    if mode not in ("", "now"):
        use.interpreter.before_cell = autoreload.reload_changed


@magic("%who")
def who(use: Call) -> None:
    print(*sorted(name for name in use.interpreter.variables if not name.startswith("_")))


@magic("%reset")
def reset(use: Call) -> None:
    if use.words() not in ([], ["-f"]):
        raise use.misuse("-f")
    for name in [name for name in use.interpreter.variables if not name.startswith("__")]:
        del use.interpreter.variables[name]
