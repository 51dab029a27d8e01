"""What the command prints, and the signals that ask it to stop."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def printable(text: object) -> str:
    """Text with no control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect Ctrl-C, SIGTERM and SIGHUP, so that the batch in hand is finished and saved.

    A second Ctrl-C or SIGTERM acts at once. SIGHUP never does, since a closing terminal may send two.
    """
    received: list[int] = []
    outer = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    insistent = set(outer)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        outer[signal.SIGHUP] = signal.getsignal(signal.SIGHUP)

    def note(number: int, _: Any) -> None:
        received.append(number)
        if number in insistent:
            signal.signal(number, outer[signal.Signals(number)])

    for number in outer:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in outer.items():
            signal.signal(number, handler)
