"""Which stored banks a wrapper descends from. A save may replace those, and must keep any other."""

from __future__ import annotations

import threading
from typing import Any

from .format import Package


class Lineage:
    """The identity of the last bank that was read from each place, and of the last that was saved to each."""

    def __init__(self, read: dict[str, str] | None = None, saved: dict[str, str] | None = None) -> None:
        self.read, self.saved = dict(read or {}), dict(saved or {})
        self.saving = threading.Lock()  # held from snapshot to write, so that no save lands on a later one

    def __reduce__(self) -> tuple[Any, ...]:
        return Lineage, (self.read, self.saved)

    def __contains__(self, identity: str) -> bool:
        return identity in (*self.read.values(), *self.saved.values())

    def descend(self, package: Package | None, *, alone: bool) -> None:
        """The wrapper has taken in this bank: `alone`, in place of all that it knew, or else beside it."""
        with self.saving:
            if alone:
                self.read, self.saved = {}, {}
            if package:
                self.read[package.where] = package.manifest.identity
