"""Holding back a signal until the work so far is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

# Schedulers warn with the last two, and submitit requeues a job on them.
_HELD = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")


class Held:
    """The signals that have arrived; true if there are any."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.handlers: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return bool(self.numbers)

    def release(self) -> None:
        """Does what each would have done, but raises `KeyboardInterrupt` in place of dying."""
        while self.numbers:
            number = self.numbers.pop(0)
            if callable(self.handlers[number]):
                self.handlers[number](number, None)
            elif self.handlers[number] != signal.SIG_IGN:
                raise KeyboardInterrupt


@contextlib.contextmanager
def holding() -> Iterator[Held]:
    held = Held()
    if threading.current_thread() is threading.main_thread():
        for number in (getattr(signal, name) for name in _HELD if hasattr(signal, name)):
            held.handlers[number] = signal.signal(number, lambda n, _: held.numbers.append(n))
    try:
        yield held
    finally:
        for number, handler in held.handlers.items():
            signal.signal(number, handler)
    held.release()
