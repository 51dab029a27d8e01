"""The processes that `accelerate launch` starts, and messages between them. They need share no file system."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as distributed

_CHUNK = 1 << 22  # bytes a message
_PATIENCE = timedelta(days=3650)  # processes meet only at the start and at the end, and a camera has no end


class Fleet:
    """This process's place among the others. The first of them leads."""

    def __init__(self) -> None:
        self.size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
        self.rank = int(os.environ["RANK"]) if self.size > 1 else 0
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if self.size > 1:
            with _contact():
                distributed.init_process_group("gloo", timeout=_PATIENCE)

    def close(self) -> None:
        if self.size > 1:
            distributed.destroy_process_group()

    def gather(self, value: Any = None) -> list[Any]:
        """Wait for the others, and return every process's value."""
        values = [value] * self.size
        if self.size > 1:
            with _contact():
                distributed.all_gather_object(values, value)
        return values

    def send(self, value: Any, rank: int) -> None:
        with _contact():
            distributed.send_object_list([value], rank)

    def receive(self, rank: int) -> Any:
        values = [None]
        with _contact():
            distributed.recv_object_list(values, rank)
        return values[0]

    def send_files(self, root: Path, paths: Iterable[Path], rank: int) -> None:
        """Send files below `root`, a piece at a time."""
        for path in paths:
            with path.open("rb") as file:
                for start in range(0, path.stat().st_size or 1, _CHUNK):
                    self.send((path.relative_to(root).as_posix(), start, file.read(_CHUNK)), rank)
        self.send(None, rank)

    def receive_files(self, root: Path, rank: int) -> None:
        while piece := self.receive(rank):
            name, start, data = piece
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            with (root / name).open("ab" if start else "wb") as file:
                file.write(data)


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise OSError(
            f"Lost touch with another process of this run ({error!s:.200}). Its own output says why. "
            "What was saved is kept, and --resume goes on from it."
        ) from error
