"""Holds an interpreter in its start-up until its script is known, and leaves no trace of itself.

`site` imports this before Python opens the script. It leaves no module in `sys.modules` that `site` has not imported.
"""

import os
import sys


def vanish(folder: str) -> "list[str]":
    """Undoes what made Python find this file, and returns the modules to import."""
    listing = os.open(folder + "/modules", os.O_RDONLY)
    modules = os.read(listing, 1 << 16).decode().split()
    os.close(listing)
    for parent, _, names in os.walk(folder, topdown=False):
        for name in names:
            os.unlink(parent + "/" + name)
        os.rmdir(parent)
    _, colon, rest = os.environ["PYTHONPATH"].partition(":")
    if colon:
        os.environ["PYTHONPATH"] = rest
    else:
        del os.environ["PYTHONPATH"]
    sys.path.remove(folder)
    sys.path_importer_cache.pop(folder, None)
    return modules


def freeze() -> None:
    """Exempts all that exists so far from garbage collection. The several collections at exit take most of a short run."""
    added = {"atexit", "gc"} - set(sys.modules)
    import atexit
    import gc

    for name in added:
        del sys.modules[name]
    if not hasattr(gc, "freeze"):
        return

    def unfreeze_if_needed() -> None:
        # A frozen cache, such as `typing`'s, can keep the program's objects from being finalised, and a file from being
        # flushed. A program that has caused a full collection has too many objects to list.
        is_large = gc.get_stats()[2]["collections"] > collections
        if is_large or any("__del__" in vars(base) for kind in classes() for base in kind.__mro__):
            gc.unfreeze()

    def classes() -> "list[type]":
        # By identity, since a metaclass can make its classes unhashable.
        return list({id(kind): kind for kind in map(type, gc.get_objects())}.values())

    atexit.register(unfreeze_if_needed)
    gc.collect()
    collections = gc.get_stats()[2]["collections"]
    gc.freeze()
    # The program's globals must be collected at exit, so they go in a module that is not frozen.
    frozen, main = sys.modules["__main__"], type(sys)("__main__")
    vars(main).update(vars(frozen))
    sys.modules.update({name: main for name, module in sys.modules.items() if module is frozen})


def read(length: int) -> bytes:
    """Takes no byte more from stdin, because the rest is the program's."""
    data = b""
    while len(data) < length:
        more = os.read(0, length - len(data))
        if not more:
            os._exit(125)
        data += more
    return data


def read_from(file: int) -> None:
    """Makes `file` the standard input. The old object would go on saying that it cannot seek."""
    os.dup2(file, 0)
    old = sys.stdin
    new = open(0, encoding=old.encoding, errors=old.errors, newline="\n", closefd=False)  # noqa: SIM115
    new.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
    vars(sys).update(stdin=new, __stdin__=new)


def wait(input_file: "str | None") -> None:
    os.write(1, b"\x06")
    count, has_script, has_input_file, rest = read(int.from_bytes(read(8), "little")).split(b"\0", 3)
    if input_file:
        if has_input_file == b"1":
            read_from(int(input_file))
        os.close(int(input_file))
    *args, script = rest.split(b"\0", int(count))
    if has_script == b"1":
        os.makedirs(os.path.dirname(sys.argv[0]), exist_ok=True)
        file = os.open(sys.argv[0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        while script:
            script = script[os.write(file, script) :]
        os.close(file)
    for argv in (sys.argv, getattr(sys, "orig_argv", [])):
        argv.extend(map(os.fsdecode, args))


def hold() -> None:
    try:
        input_file = os.environ.pop("STOCKADE_INPUT", None)
        modules = vanish(os.path.dirname(__file__))
        own = sys.modules.pop(__name__)
        try:
            # The host's own, which this file stood in front of.
            __import__(__name__)
            missing = None
        except ImportError as error:
            if error.name != own.__name__:
                raise
            missing = error
        for name in modules:
            __import__(name)
        freeze()
        wait(input_file)
    except BaseException as error:  # noqa: BLE001
        # `site` would print this and go on, and the script might not be there.
        os.write(2, f"{type(error).__name__}: {error}\n".encode())
        os._exit(125)
    if missing:
        raise missing


hold()
