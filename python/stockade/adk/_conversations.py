"""A sandbox for each conversation, kept until it has been idle too long or must make room."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from .. import Client, Sandbox, StockadeError


@dataclass
class Conversation:
    sandbox: Sandbox | None = None
    inputs: dict[str, bytes] = field(default_factory=dict)
    """The hash of each input file that the sandbox was given."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0
    expires: float = 0

    def end(self) -> None:
        sandbox, self.sandbox, self.inputs = self.sandbox, None, {}
        if sandbox:
            # If this fails, the service's idle timeout still stops the sandbox.
            with suppress(StockadeError):
                sandbox.close()


class Conversations:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_id: dict[str, Conversation] = {}
        self._timer: threading.Timer | None = None
        self._own_client: Client | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled agent starts with no conversations."""
        return type(self), ()

    def own_client(self, make: Callable[[], Client]) -> Client:
        with self._lock:
            engine = self._own_client and self._own_client._link.engine
            if not (self._own_client and engine and engine.is_running):
                self._own_client = make()
            return self._own_client

    @contextmanager
    def acquire(self, id: str | None, idle_timeout: float, max_count: int) -> Iterator[Conversation]:
        """One thread at a time has a conversation. One with no id lasts only for the block."""
        if id is None:
            single = Conversation()
            try:
                yield single
            finally:
                single.end()
            return
        with self._lock:
            conversation = self._by_id.setdefault(id, Conversation())
            conversation.users += 1
            evicted = self._remove(self._idle()[: max(0, len(self._by_id) - max_count)])
        try:
            _end_all(evicted)
            with conversation.lock:
                yield conversation
        finally:
            with self._lock:
                conversation.users -= 1
                conversation.expires = time.monotonic() + idle_timeout
                # `close` removed it meanwhile, perhaps before it had its sandbox.
                is_closed = self._by_id.get(id) is not conversation and not conversation.users
                self._schedule()
            if is_closed:
                conversation.end()

    def close(self) -> None:
        with self._lock:
            ended = self._remove(list(self._by_id))
            client, self._own_client = self._own_client, None
            self._schedule()
        try:
            _end_all(ended)
        finally:
            if client:
                client.close()

    def expire(self) -> None:
        with self._lock:
            ended = self._remove([id for id in self._idle() if self._by_id[id].expires <= time.monotonic()])
            self._schedule()
        _end_all(ended)

    def _idle(self) -> list[str]:
        """The first to expire comes first."""
        idle = (id for id, conversation in self._by_id.items() if not conversation.users)
        return sorted(idle, key=lambda id: self._by_id[id].expires)

    def _remove(self, ids: list[str]) -> list[Conversation]:
        return [self._by_id.pop(id) for id in ids]

    def _schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
        for id in self._idle()[:1]:
            wait = min(self._by_id[id].expires - time.monotonic(), threading.TIMEOUT_MAX)
            # A weak reference, so that the timer keeps no engine alive for an executor that was dropped.
            self._timer = threading.Timer(wait, _expire, [weakref.ref(self)])
            self._timer.daemon = True
            self._timer.start()


def _end_all(conversations: Iterable[Conversation]) -> None:
    """Nothing else holds them any more, so an interrupt in one must not skip the rest."""
    with ExitStack() as ending:
        for conversation in conversations:
            ending.callback(conversation.end)


def _expire(reference: "weakref.ref[Conversations]") -> None:
    if conversations := reference():
        conversations.expire()
