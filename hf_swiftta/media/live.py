"""The frames of a stream URL or a camera. A thread receives them, so that a slow reader never holds the source up."""

from __future__ import annotations

import errno
import logging
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction

import av

from . import sources
from .footage import Frame
from .hls import Fetcher
from .picture import MAX_PIXELS
from .reader import Skip
from .sources import Source
from .urls import Verify
from .video import Clock, upright

_LOG = logging.getLogger("hf_swiftta")
BACKLOG = 16  # frames that may wait for the reader
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30.0  # seconds before an attempt to reconnect
MOST_REMEMBERED = 20_000  # packets of a playlist, which starts three segments back when it is opened again

_Arrival = tuple[int, float | None, av.VideoFrame] | str  # a frame with its number and time, or word of damage


class Live(Iterator[Frame]):
    """An iterator over a URL or a camera, which connects when it is first asked for something.

    A live source never ends. It is reconnected with back-off, and its oldest waiting frame is dropped when the reader
    is `BACKLOG` behind. Dropped frames leave gaps in `Frame.number`. The URL of a finite file is read whole, and ends.
    `OSError` is raised if the source never opens, or if a finite one breaks off.

    Args:
        source: Whatever `is_live` accepts.
        skip: Told of each part of a finite file that cannot be decoded.
        after: To go on with a source that is known to be live: the next frame's number, and the Unix time from which
            `Frame.seconds` counts. The source is then waited for, even if it does not open.
        verify: Whether to check TLS certificates, or a file of the CAs to trust.
    """

    def __init__(
        self, source: Source, skip: Skip, after: tuple[int, float] | None = None, verify: Verify = True
    ) -> None:
        self.name, self._skip = sources.shown(source), skip
        self._receiver = _Receiver(self.name, sources.address(source, verify), after)
        self._close = weakref.finalize(self, self._receiver.close)

    @property
    def finite(self) -> bool | None:
        """Whether it is a file with an end. `None` until it has opened."""
        return self._receiver.finite

    def waiting(self) -> bool:
        """Whether a frame has arrived."""
        return self.ready(0) and bool(self._receiver.arrivals)

    def opened(self, timeout: float | None = None) -> bool:
        """Wait until `finite` is known. False if the time ran out."""
        receiver = self._receiver
        receiver.wait(lambda: receiver.finite is not None, timeout)
        if receiver.finite is None and receiver.failure:
            raise receiver.failure
        return receiver.finite is not None

    def ready(self, timeout: float | None = None) -> bool:
        """Wait until `next` would not have to. False if the time ran out."""
        receiver = self._receiver
        while receiver.wait(lambda: bool(receiver.arrivals), timeout):
            if not receiver.arrivals or not isinstance(receiver.arrivals[0], str):
                return True
            self._skip(str(receiver.take()))
        return False

    def __next__(self) -> Frame:
        self.ready()
        arrival = self._receiver.take()
        if not isinstance(arrival, tuple):
            raise self._receiver.failure or StopIteration
        number, seconds, frame = arrival
        return Frame(self.name, number, seconds, upright(frame, self._receiver.aspect), f"{number:06d}")

    def close(self) -> None:
        """Let go of the source and end the iteration. Any thread may call it."""
        self._close()

    def __enter__(self) -> Live:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Receiver(threading.Thread):
    """It holds no reference to its `Live`, so that one that is abandoned is closed."""

    def __init__(self, name: str, address: sources.Address, after: tuple[int, float] | None) -> None:
        super().__init__(name=name, daemon=True)
        self.address = address
        self.number, self.since = after or (0, 0.0)
        self.finite: bool | None = False if after else None
        self.aspect: Fraction | None = None  # of a pixel
        self.arrivals: deque[_Arrival] = deque()
        self.received: deque[tuple[int | None, int]] = deque(maxlen=MOST_REMEMBERED)  # packets' times and checksums
        self.replayed: set[int | None] = set()  # the times of frames in the decoder that were passed on before
        self.log: list[tuple[int, str, str]] = []
        self.failure: Exception | None = None
        self.ended = False
        self.changed = threading.Condition()

    def wait(self, until: Callable[[], bool], timeout: float | None) -> bool:
        with self.changed:
            if self.ident is None and not self.ended:
                self.start()
            return self.changed.wait_for(lambda: self.ended or until(), timeout)

    def take(self) -> _Arrival | None:
        with self.changed:
            self.changed.notify_all()
            return self.arrivals.popleft() if self.arrivals else None

    def close(self) -> None:
        with self.changed:
            self.arrivals.clear()
            self._end(None)
        if self.is_alive() and self is not threading.current_thread():
            self.join(0.5)  # on a silent source it stays in FFmpeg until the timeout

    def _end(self, failure: Exception | None) -> None:
        with self.changed:
            if not self.ended:
                self.failure, self.ended = failure, True
            self.changed.notify_all()

    def run(self) -> None:
        try:
            with av.logging.Capture() as self.log:  # and thrown away: FFmpeg's lines quote URLs and logins
                self._stay_connected()
        except Exception as error:
            self._end(error)
        self._end(None)

    def _stay_connected(self) -> None:
        pause = FIRST_PAUSE
        while not self.ended:
            first = self.number
            try:
                with sources.connect(self.address) as (container, playlist):
                    if self._receive(container, playlist):
                        return
                cause = "it ended"
            except av.ExitError:
                cause = f"it sent nothing for {sources.TIMEOUT:g} s"
            except (av.FFmpegError, OSError) as error:
                cause = error.strerror or "it failed"
            self.log.clear()
            if self.finite is None:
                raise OSError(f"Cannot open {self.name}: {cause}.")
            if self.finite:
                raise OSError(f"{self.name} broke off after {self.number} frames: {cause}.")
            pause = FIRST_PAUSE if self.number > first else min(2 * pause, LONGEST_PAUSE)
            if not self.ended:
                _LOG.warning("Lost %s: %s. Trying again in %g s.", self.name, cause, pause)
            self.wait(lambda: False, pause)

    def _receive(self, container: av.container.InputContainer, playlist: Fetcher | None) -> bool:
        """Pass on the frames of one connection. Returns whether the source has come to its end."""
        if not container.streams.video:
            raise OSError(0, "it holds no video")
        stream, segmented = container.streams.video[0], playlist is not None
        with self.changed:
            if self.finite is None:
                self.finite, self.since = playlist.has_an_end if playlist else _has_an_end(container), time.time()
                self.changed.notify_all()
        if playlist and playlist.has_an_end and not self.finite:  # the broadcast is over, and this is its recording
            return True
        # A segment's frames come in a burst, and are not late until it is nearly their time.
        patience = None if self.finite else 0.9 / float(stream.guessed_rate or 25) if segmented else 0.0
        self.clock, self.replayed = Clock(stream), set()
        try:
            for packet in self._packets(container, stream, playlist):
                if segmented and not self.finite:
                    self._remember(packet)
                self._decode(stream, packet, patience)
        except av.InvalidDataError as error:
            self._damage(f"Cannot read {self.name} from frame {self.number} on: {error.strerror}")
        except OSError as error:
            if _has_a_size(container) or segmented or isinstance(error, TimeoutError):
                raise
            # A server that gave no length can end a file only by hanging up.
            self._decode(stream, None, patience)
            if self.number < stream.frames:
                raise
            return bool(self.finite)
        self._decode(stream, None, patience)
        return bool(self.finite)

    def _packets(
        self, container: av.container.InputContainer, stream: av.VideoStream, playlist: Fetcher | None
    ) -> Iterator[av.Packet]:
        """The video's packets. FFmpeg's own timeout never runs out while there is sound."""
        latest, packets = time.monotonic(), container.demux()
        while not self.ended:
            self.log.clear()
            try:
                packet = next(packets)
            except StopIteration:
                return
            except BlockingIOError:  # a Mac's camera has no frame yet
                time.sleep(0.005)
                packets = container.demux()
            else:
                if packet.size and packet.stream.index == stream.index:
                    yield packet
                    latest = time.monotonic()
            longest = playlist.longest_pause if playlist else sources.TIMEOUT
            if not self.finite and time.monotonic() - latest > longest:
                raise OSError(errno.ETIMEDOUT, f"it sent no video for {longest:g} s")

    def _remember(self, packet: av.Packet) -> None:
        if (key := (packet.pts, zlib.crc32(packet))) in self.received:
            self.replayed.add(packet.pts)
        else:
            self.received.append(key)

    def _decode(self, stream: av.VideoStream, packet: av.Packet | None, patience: float | None) -> None:
        try:
            frames = stream.decode(packet)
        except av.FFmpegError as error:
            self._damage(f"Cannot read a frame of {self.name} near frame {self.number}: {error.strerror}")
            return
        self.aspect = stream.sample_aspect_ratio
        for frame in frames:
            if frame.width * frame.height > MAX_PIXELS:
                size = f"{frame.width} x {frame.height}"
                raise ValueError(f"{self.name} is {size}, and at most {MAX_PIXELS:,} pixels are accepted.")
            if frame.pts in self.replayed:
                self.replayed.remove(frame.pts)
                continue
            moment = self.clock.seconds(frame, self.number) if self.finite else round(time.time() - self.since, 3)
            self._put((self.number, moment, frame), patience)
            self.number += 1

    def _damage(self, message: str) -> None:
        """A live source is joined in mid-stream and loses packets, so only a file's damage is news."""
        if self.finite:
            self._put(message, None)

    def _put(self, arrival: _Arrival, patience: float | None) -> None:
        with self.changed:
            if not self.wait(lambda: len(self.arrivals) < BACKLOG, patience):
                self.arrivals.popleft()
            if not self.ended:
                self.arrivals.append(arrival)
                self.changed.notify_all()


def _has_an_end(container: av.container.InputContainer) -> bool:
    if "mp4" in container.format.name.split(","):  # the duration of a fragmented one is that of its first fragments
        return bool(_has_a_size(container) or container.streams.video[0].frames)
    return bool(_has_a_size(container) or container.duration)


def _has_a_size(container: av.container.InputContainer) -> bool:
    return (container.size or 0) > 0  # FFmpeg gives a negative error code for a size that it does not know
