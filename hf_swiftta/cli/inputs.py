"""A run's inputs: their streams' names, how far each has been read, and the order in which they take turns."""

from __future__ import annotations

import itertools
import re
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image
from pydantic import BaseModel, Field

from ..experts.bank import checked_name
from ..media.footage import Frame, open_footage
from ..media.live import Live, is_live
from ..media.sources import shown
from .terminal import printable

POLL = 0.01  # seconds between looks at a silent source, and at the stop requests


class Position(BaseModel):
    """How far an input has been served."""

    total: int | None = None  # the frames that a folder or a file says it has
    live: bool = False
    since: float = Field(default_factory=time.time)
    frames: int = 0
    rows: int = 0  # more than `frames` while a resumed run makes up the learning that a kill lost
    skips: int = 0
    next_number: int = 0
    digest: int = 0  # of the frames served, unless it is live

    @property
    def dropped(self) -> int:
        return self.next_number - self.frames if self.live else 0

    def advance(self, frame: Frame) -> None:
        self.frames, self.next_number = self.frames + 1, frame.number + 1
        if not self.live:
            glimpse = frame.image.resize((16, 16), Image.Resampling.NEAREST).tobytes()
            self.digest = zlib.crc32(ascii((frame.source, frame.number)).encode() + glimpse, self.digest)


def identity(source: str) -> str:
    """What names an input from any working folder, with no password."""
    return shown(source) if is_live(source) else str(Path(source).resolve())


def title(source: str) -> str:
    return shown(source) if is_live(source) else Path(source).resolve().name


def stream_names(sources: Sequence[str], given: Sequence[str]) -> list[str | None]:
    """A name for each input. With several, it also names the folder of the input's masks."""
    for name in given:
        checked_name("--stream", name)
    if len(sources) == 1:
        return [given[-1] if given else None]
    if given:
        if len(given) != len(sources) or len({name.casefold() for name in given}) != len(given):
            raise ValueError(f"Give --stream once for each of the {len(sources)} inputs, no two alike, or not at all.")
        if unfit := [name for name in given if not re.fullmatch(r"[^./\\][^/\\]*", name)]:
            raise ValueError(f"--stream {unfit[0]!r} cannot name a folder: it is empty, starts with . or has a slash.")
        return list(given)
    names: dict[str, str] = {}
    for source in sources:
        stem = re.sub(r"[^\w.]+", "-", printable(title(source)).split("://")[-1])[:60].strip("-.") or "input"
        numbered = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in numbered if name.casefold() not in names)
        names[name.casefold()] = name
    return list(names.values())


class Input:
    def __init__(self, source: str, stream: str | None, position: Position, exclude: list[Path]) -> None:
        self.source, self.stream, self.position = source, stream, position
        self.unread: list[str] = []  # word of what was skipped, until a batch takes it
        self.repeats = position.skips  # those that were told before the run was resumed
        self.ended = False
        self.total: int | None = None
        self.frames: Iterator[Frame] = iter(())
        self.remote = is_live(source)
        if not self.remote:
            if any(Path(source).resolve().is_relative_to(folder.resolve()) for folder in exclude):
                raise ValueError(f"{source} is where this run would write its own pictures. Choose another --output.")
            footage = open_footage(Path(source), exclude=exclude)
            self.total, self.frames = footage.total, footage.frames(self.unread.append)

    def connect(self) -> None:
        """Start to open a URL or a camera, without waiting for it."""
        if self.remote:
            position = self.position
            after = (position.next_number, position.since) if position.live else None
            self.frames = Live(self.source, self.unread.append, after)
            self.frames.opened(0)

    def seek(self, stops: Sequence[int]) -> None:
        """Wait for it to open, and pass over the frames that were served, which must be the same as they were."""
        position, seen = self.position, Position()
        if isinstance(self.frames, Live):
            while not self.frames.opened(POLL):
                if stops:
                    return
            if not self.frames.finite and not position.digest:
                position.live = True
                return
        while seen.frames < position.frames and (frame := self.take(stops)):
            seen.advance(frame)
        if not stops and position.frames and (seen.digest, self.total) != (position.digest, position.total):
            had = "other frames" if self.total == position.total else f"{position.total} frames, not {self.total}"
            raise ValueError(
                f"Cannot resume: {shown(self.source)} has changed. It had {had}. "
                "Put it back, or start a new run from the saved bank in another --output."
            )
        position.total = self.total

    def take(self, stops: Sequence[int]) -> Frame | None:
        """The next frame. None at the end, on a stop request, or if a live source has none just now."""
        while isinstance(self.frames, Live) and not self.frames.ready(0 if self.position.live else POLL):
            if stops or self.position.live:
                return None
        if stops:
            return None
        frame = next(self.frames, None)
        self.ended = frame is None
        return frame

    def news(self) -> list[str]:
        """What has been skipped since the last call."""
        messages, self.repeats = self.unread[self.repeats :], max(0, self.repeats - len(self.unread))
        self.unread.clear()
        return messages

    def close(self) -> None:
        if isinstance(self.frames, Live):
            self.frames.close()


@dataclass
class Batch:
    turn: int  # the input that is asked next
    frames: list[tuple[Input, Frame]] = field(default_factory=list)
    skips: list[tuple[Input, str]] = field(default_factory=list)


def batches(inputs: Sequence[Input], size: int, turn: int, stops: Sequence[int]) -> Iterator[Batch]:
    """A frame from each input in turn. A live source with nothing to give loses its turn.

    Files always fill a batch, and one that a stop request cuts short is given up, since learning depends on where
    batches end.
    """
    while not all(each.ended for each in inputs):
        batch, idle = Batch(turn), 0
        while len(batch.frames) < size and idle < len(inputs):
            current, turn = inputs[turn], (turn + 1) % len(inputs)
            frame = None if current.ended else current.take(stops)
            batch.skips += [(current, message) for message in current.news()]
            idle += 1
            if frame:
                batch.frames.append((current, frame))
                batch.turn, idle = turn, 0
        if stops:
            return
        if batch.frames or batch.skips:
            yield batch
        else:
            time.sleep(POLL)
