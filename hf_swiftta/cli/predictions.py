"""Writing predictions: a row a frame, and for segmentation a mask and an overlay."""

from __future__ import annotations

import csv
import json
import os
from collections.abc import Sequence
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


class Predictions:
    def __init__(self, folder: Path, kind: str, labels: Sequence[str]) -> None:
        self.folder, self.kind, self.labels = folder, kind, labels
        self.path = folder / f"predictions.{kind}"
        self.file = self.path.open("w", newline="", encoding="utf-8", errors="backslashreplace")
        # All text is quoted, so that a spreadsheet set to split at semicolons cannot cut a formula out of a name.
        self.csv = csv.writer(self.file, quoting=csv.QUOTE_NONNUMERIC)
        self.rows = 0

    def add(self, frame: Frame, result: Classification | Segmentation) -> Image.Image:
        """Write one frame's results, and return the picture that shows them."""
        row: dict[str, Any] = {"file": frame.source, "frame": frame.number, "seconds": frame.seconds}
        picture = frame.image
        if isinstance(result, Classification):
            row |= {"label": result.label, "label_id": result.label_id, "score": round(result.score, 6)}
        else:
            picture = overlay(frame.image, result.mask, self.labels)
            mask = Image.fromarray(result.mask if result.mask.dtype == np.uint8 else result.mask.astype(np.uint16))
            row |= {"mask": f"masks/{frame.stem}.png", "overlay": f"overlays/{frame.stem}.jpg"}
            for image, name in ((mask, row["mask"]), (picture, row["overlay"])):
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                image.save(self.folder / name)
        row |= {"expert_id": result.expert_id, "novel": result.novel}

        if self.kind == "jsonl":
            if isinstance(result, Classification):
                row["top_k"] = [vars(entry) | {"score": round(entry.score, 6)} for entry in result.top_k]
            self.file.write(json.dumps(row) + "\n")
        else:
            if self.rows == 0:
                self.file.write(",".join(row) + "\r\n")
            self.csv.writerow(map(inert, row.values()))
        self.rows += 1
        self.file.flush()
        return picture

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()
