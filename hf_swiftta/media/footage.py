"""The frames of a folder or a video, one at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import av
from PIL import Image

from .images import MAX_PIXELS, is_image_name, list_images, load_image

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"})


@dataclass(frozen=True)
class Frame:
    source: str  # the file, relative to the input
    number: int  # its place in the input, from 0
    seconds: float | None  # into a video
    image: Image.Image
    stem: str  # names its mask and overlay

    @property
    def title(self) -> str:
        return self.source if self.seconds is None else f"frame {self.number}, {self.seconds:.1f} s"


class Pictures:
    def __init__(self, root: Path, paths: list[Path]) -> None:
        self.root, self.paths = root, paths
        self.total: int | None = len(paths)

    def frames(self, skip: Callable[[str], None]) -> Iterator[Frame]:
        for number, path in enumerate(self.paths):
            try:
                image = load_image(path)
            except ValueError as error:
                skip(str(error))
                continue
            name = path.relative_to(self.root).as_posix()
            # Other suffixes stay in the stem, so that a.jpg and a.png get a mask each.
            yield Frame(name, number, None, image, name.removesuffix(".png"))


class Video:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with self._open() as container:
                stream = container.streams.video[0]
                self.total: int | None = stream.frames or None
                width, height = stream.width, stream.height
        except (av.FFmpegError, IndexError) as error:
            raise ValueError(f"{path} is neither a folder, an image nor a video that can be read ({error}).") from error
        if width * height > MAX_PIXELS:
            raise ValueError(f"{path} is {width} x {height}, and at most {MAX_PIXELS:,} pixels are accepted.")

    def _open(self) -> av.container.InputContainer:
        # A playlist could otherwise make FFmpeg fetch addresses.
        return av.open(
            f"file:{self.path.resolve()}", "r", options={"protocol_whitelist": "file"}, metadata_errors="replace"
        )

    def frames(self, skip: Callable[[str], None]) -> Iterator[Frame]:
        for number, frame in enumerate(self.decoded(skip)):
            yield Frame(self.path.name, number, frame.time, upright(frame), f"{number:06d}")

    def decoded(self, skip: Callable[[str], None]) -> Iterator[av.VideoFrame]:
        number = 0
        with self._open() as container:
            try:
                for frame in container.decode(video=0):
                    yield frame
                    number += 1
            except av.FFmpegError as error:
                skip(f"Cannot read {self.path} from frame {number} on: {error}")


def upright(frame: av.VideoFrame) -> Image.Image:
    return frame.to_image().rotate(frame.rotation, expand=True)


class Playhead:
    """Videos' frames by number, with one video open at a time. To go back is to decode from the start again."""

    def __init__(self) -> None:
        self.video: Video | None = None
        self.frames: Iterator[av.VideoFrame] = iter(())
        self.position = 0

    def images(self, path: Path) -> list[Callable[[], Image.Image]]:
        """What reads each frame of a video. A damaged video is refused here."""
        video = Video(path)
        if not (count := sum(1 for _ in video.decoded(_refuse))):
            raise ValueError(f"{path} holds no frames.")
        return [partial(self._image, video, number) for number in range(count)]

    def _image(self, video: Video, number: int) -> Image.Image:
        if video is not self.video or number < self.position:
            self.video, self.frames, self.position = video, video.decoded(_refuse), 0
        frame = next(itertools.islice(self.frames, number - self.position, None), None)
        if frame is None:
            raise ValueError(f"{video.path} has changed while it was read: it has no frame {number} any more.")
        self.position = number + 1
        return upright(frame)


def _refuse(message: str) -> None:
    raise ValueError(message)


def is_video_name(name: str) -> bool:
    return not name.startswith(".") and Path(name).suffix.lower() in VIDEO_SUFFIXES


Footage = Pictures | Video


def open_footage(path: Path, exclude: list[Path]) -> Footage:
    if path.is_dir():
        unwanted = [folder.resolve() for folder in exclude]
        paths = [p for p in list_images(path) if not any(map(p.resolve().is_relative_to, unwanted))]
        return Pictures(path, paths)
    if not path.is_file():
        raise FileNotFoundError(f"There is no folder or file {path}.")
    return Pictures(path.parent, [path]) if is_image_name(path.name) and path.suffix.lower() != ".gif" else Video(path)
