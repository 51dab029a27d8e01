"""Writing predictions: a row a frame, a segmenter's masks, and pictures that show masks or boxes."""

from __future__ import annotations

import csv
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..media.footage import Frame
from ..outputs import Classification, Detection, Segmentation
from ..palette import overlay

PICTURE_FOLDERS = ("masks", "overlays")
_BOX = ("label", "label_id", "score", "left", "top", "right", "bottom")

Result = Classification | Segmentation | Detection


def inert(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, quoted or not. A leading apostrophe keeps it text."""
    risky = isinstance(cell, str) and (cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if risky else cell


def describe(
    frame: Frame, result: Result, stream: str | None, labels: Sequence[str], output: Path
) -> tuple[dict[str, Any], Image.Image]:
    """A frame's row, and the picture that shows its result. The pictures that a row names are saved in `output`."""
    row: dict[str, Any] = {"stream": stream} if stream else {}
    row |= {"file": frame.source, "frame": frame.number, "seconds": frame.seconds}
    route = {"expert_id": result.expert_id, "novel": result.novel}
    if isinstance(result, Classification):
        row |= {"label": result.label, "label_id": result.label_id, "score": round(result.score, 6)} | route
        return row | {"top_k": [vars(entry) | {"score": round(entry.score, 6)} for entry in result.top_k]}, frame.image

    def saved(image: Image.Image, folder: str, suffix: str) -> str:
        name = f"{folder}/{stream}/{frame.stem}{suffix}" if stream else f"{folder}/{frame.stem}{suffix}"
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(output / name)
        return name

    if isinstance(result, Detection):
        picture = _drawn(frame, result)
        return row | {"overlay": saved(picture, "overlays", ".jpg")} | route | {"boxes": _listed(result)}, picture
    picture = overlay(frame.image, result.mask, labels)
    mask = Image.fromarray(result.mask if result.mask.dtype == np.uint8 else result.mask.astype(np.uint16))
    return row | {"mask": saved(mask, "masks", ".png"), "overlay": saved(picture, "overlays", ".jpg")} | route, picture


def _listed(result: Detection) -> list[dict[str, Any]]:
    found = zip(result.labels, result.label_ids.tolist(), result.scores.tolist(), result.boxes.tolist(), strict=True)
    return [
        dict(zip(_BOX, (label, label_id, round(score, 6), *(round(edge, 2) for edge in box)), strict=True))
        for label, label_id, score, box in found
    ]


def _drawn(frame: Frame, result: Detection) -> Image.Image:
    scale = np.divide(frame.image.size, frame.size[::-1])  # a large input is read smaller
    return replace(result, boxes=result.boxes * np.tile(scale, 2)).draw(frame.image)


def _flat(row: dict[str, Any]) -> list[dict[str, Any]]:
    """A row as lines of CSV. A detector's has one a box, or one with empty cells, and each counts the frame's boxes."""
    cells = {name: cell for name, cell in row.items() if name not in ("top_k", "expert_id", "novel")}
    route = {name: row[name] for name in ("expert_id", "novel")}  # last, where renumbering looks
    if "boxes" not in row:
        return [cells | route]
    return [cells | {"boxes": len(row["boxes"])} | box | route for box in row["boxes"] or [dict.fromkeys(_BOX)]]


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
        lines, text = _flat(row), io.StringIO()
        text.write(",".join(lines[0]) + "\r\n" if first else "")
        # All text is quoted, so that a spreadsheet set to split at semicolons cannot cut a formula out of a name.
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(inert, line.values()) for line in lines)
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
        """Each whole row from a byte on, as written, and its last line as read. It ends at one that was cut short."""
        header, line, lines = self.header(), b"", []
        with self.path.open("rb") as file:
            file.seek(start or len(header))
            for piece in file:
                line += piece
                if self.is_csv and line.count(b'"') % 2:  # a line break in a name
                    continue
                try:
                    cells = csv.DictReader([header.decode(), line.decode()], restval="") if self.is_csv else None
                    row = next(cells) if cells else json.loads(line)
                    expected = int(row.get("boxes", 1)) if cells else 1
                except (ValueError, csv.Error):
                    return
                if not line.endswith(b"\n"):
                    return
                lines.append(line)
                line = b""
                if len(lines) >= expected:
                    yield b"".join(lines), row
                    lines.clear()

    def renumbered(self, record: bytes, new_id: Callable[[int], int]) -> bytes:
        """A written row, with another id for its expert. Quoted text is left alone."""
        where = rb'"[^"]*"|(?<=,)(\d+)(?=,\w+\r\n)' if self.is_csv else rb'(?<=, "expert_id": )(\d+)'
        return re.sub(where, lambda found: b"%d" % new_id(int(found[1])) if found[1] else found[0], record)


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
