# ruff: noqa: F401
# The two modules with an underscore load far faster than their wrappers.
import _signal as signal
import _socket as socket
import errno
import os
import time

globals().update(os.environ)
# Never a plain 1, which is the host's init if the pid namespace is missing.
INIT = os.getppid()
MIB = 1 << 20


def attempting():
    os.write(1, b"@attempt\n")


def got(*words):
    os.write(1, f"@got {' '.join(map(str, words))}\n".encode())


def attempt(action, *args, **named):
    """Prints the result too, for the oracle to search for secrets."""
    attempting()
    try:
        os.write(1, f"{action(*args, **named)}\n".encode())
    except OSError as error:
        got(errno.errorcode[error.errno])
    else:
        got("ok")


def observe(*words):
    attempting()
    got(*words)


def read(path):
    with open(path, errors="replace") as file:
        return file.read()


def write(path, text="changed"):
    with open(path, "w") as file:
        file.write(text)


def status(key, pid="self"):
    return read(f"/proc/{pid}/status").split(f"\n{key}:")[1].split("\n")[0].strip()


def meanwhile():
    os.write(1, b"@ready\n")
    os.read(0, 1)
