"""What each stream has been served, for monitoring. It is no part of the bank."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .method.expert import ExpertSummary
from .outputs import Route

RECENT = 1000  # a stream's frames behind its shares


@dataclass
class _Tally:
    frames: int = 0
    novel: int = 0
    recent: deque[Route] = field(default_factory=lambda: deque(maxlen=RECENT))


class Tallies:
    def __init__(self) -> None:
        self._streams: dict[str, _Tally] = {}  # the least recently used first
        self._lock = threading.Lock()

    def add(self, streams: Iterable[str], routes: Iterable[Route], most: int) -> None:
        with self._lock:
            for stream, route in zip(streams, routes, strict=True):
                tally = self._streams[stream] = self._streams.pop(stream, _Tally())
                tally.frames, tally.novel = tally.frames + 1, tally.novel + route.novel
                tally.recent.append(route)
                if len(self._streams) > most:
                    del self._streams[next(iter(self._streams))]

    def report(self, experts: Iterable[ExpertSummary]) -> dict[str, dict[str, Any]]:
        with self._lock:
            tallies = {name: _Tally(t.frames, t.novel, t.recent.copy()) for name, t in sorted(self._streams.items())}
        heirs = {expert_id: expert for expert in experts for expert_id in (expert.id, *expert.merged)}
        return {name: _report(tally, heirs) for name, tally in tallies.items()}


def _report(tally: _Tally, heirs: dict[int, ExpertSummary]) -> dict[str, Any]:
    recent = tally.recent
    served = Counter(heirs[route.expert_id].id for route in recent if route.expert_id in heirs)
    met = sorted({heirs[route.domain].id for route in recent if route.domain in heirs})
    return {
        "frames": tally.frames,
        "novel_frames": tally.novel,
        "novel_share": sum(route.novel for route in recent) / len(recent),
        "experts": [{"id": i, "name": heirs[i].name, "share": n / len(recent)} for i, n in served.most_common()],
        "alarms": [{"id": i, "withdrawn": heirs[i].withdrawn, "text": heirs[i].alarm} for i in met if heirs[i].alarm],
    }
