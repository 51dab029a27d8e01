"""Writing predictions: a row a frame, and for segmentation a mask and an overlay."""

from __future__ import annotations

import csv
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..media.footage import Frame
from ..outputs import Classification, Segmentation
from ..palette import overlay

PICTURE_FOLDERS = ("masks", "overlays")


def inert(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, quoted or not. A leading apostrophe keeps it text."""
    risky = isinstance(cell, str) and (cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if risky else cell


def describe(
    frame: Frame, result: Classification | Segmentation, stream: str | None, labels: Sequence[str], output: Path
) -> tuple[dict[str, Any], Image.Image]:
    """A frame's row, and the picture that shows its result. A segmenter's pictures are saved in `output`."""
    row: dict[str, Any] = {"stream": stream} if stream else {}
    row |= {"file": frame.source, "frame": frame.number, "seconds": frame.seconds}
    route = {"expert_id": result.expert_id, "novel": result.novel}
    if isinstance(result, Classification):
        row |= {"label": result.label, "label_id": result.label_id, "score": round(result.score, 6)} | route
        return row | {"top_k": [vars(entry) | {"score": round(entry.score, 6)} for entry in result.top_k]}, frame.image
    picture = overlay(frame.image, result.mask, labels)
    mask = Image.fromarray(result.mask if result.mask.dtype == np.uint8 else result.mask.astype(np.uint16))
    stem = f"{stream}/{frame.stem}" if stream else frame.stem
    row |= {"mask": f"masks/{stem}.png", "overlay": f"overlays/{stem}.jpg"}
    for image, name in ((mask, row["mask"]), (picture, row["overlay"])):
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(output / name)
    return row | route, picture


@dataclass(frozen=True)
class Table:
    """A file of rows, in CSV or JSON Lines as its suffix says."""

    path: Path

    @property
    def is_csv(self) -> bool:
        return self.path.suffix == ".csv"

    def encode(self, row: dict[str, Any], first: bool) -> bytes:
        if not self.is_csv:
            return json.dumps(row).encode() + b"\n"
        cells, text = {name: inert(cell) for name, cell in row.items() if name != "top_k"}, io.StringIO()
        text.write(",".join(cells) + "\r\n" if first else "")
        # All text is quoted, so that a spreadsheet set to split at semicolons cannot cut a formula out of a name.
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerow(cells.values())
        return text.getvalue().encode("utf-8", "backslashreplace")

    def header(self) -> bytes:
        with self.path.open("rb") as file:
            return file.readline() if self.is_csv else b""

    def checksum(self, size: int) -> int:
        """Of its first bytes."""
        checksum = 0
        with self.path.open("rb") as file:
            while piece := file.read(min(size - file.tell(), 1 << 20)):
                checksum = zlib.crc32(piece, checksum)
        return checksum

    def rows(self, start: int = 0) -> Iterator[tuple[bytes, dict[str, Any]]]:
        """Each whole row from a byte on, as written and as read. It ends at one that was cut short."""
        header, record = self.header(), b""
        with self.path.open("rb") as file:
            file.seek(start or len(header))
            for line in file:
                record += line
                if self.is_csv and record.count(b'"') % 2:  # a line break in a name
                    continue
                try:
                    cells = csv.DictReader([header.decode(), record.decode()]) if self.is_csv else None
                    row = next(cells) if cells else json.loads(record)
                except (ValueError, csv.Error):
                    return
                if not record.endswith(b"\n"):
                    return
                yield record, row
                record = b""

    def renumbered(self, record: bytes, new_id: Callable[[int], int]) -> bytes:
        """A written row, with another id for its expert."""
        where = rb"(?<=,)\d+(?=,\w+\r\n\Z)" if self.is_csv else rb'(?<=, "expert_id": )\d+'
        return re.sub(where, lambda found: b"%d" % new_id(int(found[0])), record)


class Predictions:
    """Adds rows to a table, after its first `size` bytes."""

    def __init__(self, table: Table, size: int) -> None:
        self.table, self.size = table, size
        self.file = table.path.open("ab")
        self.file.truncate(size)
        self.checksum = table.checksum(size)

    def add(self, row: dict[str, Any]) -> None:
        record = self.table.encode(row, first=not self.size)
        self.file.write(record)
        self.file.flush()
        self.size, self.checksum = self.size + len(record), zlib.crc32(record, self.checksum)

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()
