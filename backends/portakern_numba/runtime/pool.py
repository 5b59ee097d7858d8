"""Threads that run what they are given, started as needed.

``ThreadPoolExecutor`` will not do: it refuses work once the main thread has ended,
and cannot even be imported from an ``atexit`` hook.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

_Inbox = SimpleQueue[tuple[Callable[[], None], Future[None]]]


class Pool:
    def __init__(self) -> None:
        self._idle: list[_Inbox] = []

    def submit(self, function: Callable[[], None]) -> Future[None]:
        """Raises RuntimeError if no thread can start, as when Python is exiting."""
        try:
            inbox = self._idle.pop()  # The last to finish has the warmest caches.
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(
                None, self._serve, "portakern", (inbox,), daemon=True
            ).start()
        future: Future[None] = Future()
        inbox.put((function, future))
        return future

    def _serve(self, inbox: _Inbox) -> None:
        while True:
            function, future = inbox.get()
            try:
                function()
            except Exception as error:
                self._idle.append(inbox)
                future.set_exception(error)
            else:
                self._idle.append(inbox)
                future.set_result(None)
