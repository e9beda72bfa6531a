"""A queue of work for a bounded number of threads."""

import threading
from collections import deque
from collections.abc import Callable

_MAX_THREADS = 64


class ThreadPool:
    """Unlike a ThreadPoolExecutor, it works during exit and keeps no idle threads, which are unsafe to fork."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[Callable[[], None]] = deque()
        self._count = 0

    def submit(self, work: Callable[[], None]) -> None:
        """`work` must not raise."""
        with self._lock:
            self._queue.append(work)
            if self._count >= _MAX_THREADS:
                return
        try:
            threading.Thread(target=self._drain, name="stockade", daemon=True).start()
        except RuntimeError:
            # The interpreter is exiting, or has no thread to spare.
            self._drain()

    def _drain(self) -> None:
        # Counted here and not in `submit`, where a KeyboardInterrupt could leave the count wrong.
        with self._lock:
            if self._count >= _MAX_THREADS:
                return
            self._count += 1
        while work := self._next():
            work()

    def _next(self) -> Callable[[], None] | None:
        with self._lock:
            if self._queue:
                return self._queue.popleft()
            self._count -= 1
            return None
