"""Makes a process of the test's own outlive SIGKILL, as one does that is stuck in the kernel.

`tracer.py self PID` holds that process, and `tracer.py child PID` the next one that it forks. A tracer
stops it at its exit, with its descriptors still open. It goes free when this script's input ends.
"""

import ctypes
import os
import sys

CONT, DETACH, SEIZE = 7, 17, 0x4206
TRACE_FORK, TRACE_EXIT = 0x2, 0x40
EVENT_FORK = 1
WAIT_ALL = 0x40000000

libc = ctypes.CDLL(None, use_errno=True)


def ptrace(request: int, pid: int, data: int) -> None:
    if libc.ptrace(request, pid, ctypes.c_void_p(0), ctypes.c_void_p(data)) != 0:
        raise OSError(ctypes.get_errno(), "ptrace")


def main(which: str, pid: int) -> None:
    ptrace(SEIZE, pid, TRACE_EXIT | (TRACE_FORK if which == "child" else 0))
    print("tracing", flush=True)
    if which == "child":
        while (status := os.waitpid(pid, WAIT_ALL)[1]) >> 16 != EVENT_FORK:
            ptrace(CONT, pid, 0 if status >> 16 else os.WSTOPSIG(status))
        ptrace(DETACH, pid, 0)
    sys.stdin.read()


main(sys.argv[1], int(sys.argv[2]))
