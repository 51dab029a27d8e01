"""One process's share of a run: its inputs, the loop over their frames, and its saves."""

from __future__ import annotations

import argparse
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..arguments import check_writable
from ..hub.disk import write_atomically
from ..serving import server_of
from ..tasks import CLASSIFICATION
from ..wrapper import SwiTTAWrapper
from . import report
from .checkpoint import FOLDER, Checkpoint, Progress
from .inputs import Batch, Input, Position, batches, identity, stream_names, title
from .predictions import PICTURE_FOLDERS, Predictions, Result, Table, describe, inert
from .terminal import printable

PAGE = "report.html"
STOPPED = "The run was stopped early."
_GOING = "The run was still going when this was written."
_OUTPUTS = ("predictions.csv", "predictions.jsonl", PAGE, *PICTURE_FOLDERS)


class Share:
    """Making one checks the flags, the output and the inputs on disk, and writes nothing.

    A lone process writes the run's results as it goes. One of several keeps them beside its checkpoint.
    """

    def __init__(self, args: argparse.Namespace, rank: int, processes: int, cleanup: ExitStack) -> None:
        self.args, self.alone, self.cleanup = args, processes == 1, cleanup
        output: Path = args.output
        own = output / FOLDER / str(rank)
        learns = self.alone and args.mode == "adapt"  # a frozen run's bank is saved too, for its CFA contexts
        self.checkpoint = cleanup.enter_context(closing(Checkpoint(own, (output if learns else own) / "bank")))
        self.table = Table((output if self.alone else own) / f"predictions.{args.format}")
        pictures = [output / name for name in PICTURE_FOLDERS]
        streams = stream_names(args.inputs, args.stream)
        mine = list(zip(args.inputs, streams, strict=True))[rank::processes]

        for folder in (output, own, *([output / "bank"] if args.mode == "adapt" else [])):
            check_writable(folder)
        settings, resumable = _settings(args, processes), self.checkpoint.record.exists()
        if resumable:
            self.checkpoint.hold()
        if resumable and args.resume:
            self.progress = self.checkpoint.read(settings)
        else:
            self._refuse_earlier(resumable)
            replaces = resumable or (output / PAGE).exists()  # or else any masks there are the user's own
            self.progress = Progress(settings=settings, positions=[Position() for _ in mine], replaces=replaces)
        self.inputs = [
            cleanup.enter_context(closing(Input(source, stream, position, pictures)))
            for (source, stream), position in zip(mine, self.progress.positions, strict=True)
        ]
        if self.progress.saved:
            self._count_later_rows()

    def _refuse_earlier(self, resumable: bool) -> None:
        output = self.args.output
        if self.args.overwrite:
            return
        if resumable and not self.checkpoint.finished():
            raise ValueError(
                f"{output} holds a run that did not finish. Pass --resume to go on with it, or choose another --output."
            )
        if earlier := [name for name in (*_OUTPUTS, "bank") if (output / name).exists()] or [FOLDER] * resumable:
            lacks = ", but no checkpoint to resume from" if self.args.resume else ""
            raise ValueError(
                f"{output} already holds {earlier[0]}{lacks}. Choose another --output, or pass --overwrite."
            )

    def _count_later_rows(self) -> None:
        """Rows that were written after the last save stay. A file's frames are served again, but only to learn."""
        progress = self.progress
        if not self.table.path.is_file() or self.table.checksum(progress.written) != progress.checksum:
            raise ValueError(
                f"Cannot resume: {self.table.path} has been changed or removed since the run saved it. "
                "Put it back, or start a new run from the saved bank in another --output."
            )
        spelt = inert if self.table.is_csv else lambda name: name
        positions = {spelt(self._column(each)): each.position for each in self.inputs}
        for record, row in self.table.rows(progress.written):
            if (position := positions.get(row.get("stream"))) is None:
                break
            progress.written = (progress.written or len(self.table.header())) + len(record)
            position.rows += 1
            if position.live:
                position.frames, position.next_number = position.rows, int(row["frame"]) + 1
                progress.tally.unlearnt += 1

    def _column(self, source: Input) -> str | None:
        return source.stream if len(self.args.inputs) > 1 else None

    def open(self, model: SwiTTAWrapper, stops: Sequence[int]) -> None:
        """Bring each input to its next frame. Nothing is written yet."""
        self.model = model
        if model.task != CLASSIFICATION:
            for name in PICTURE_FOLDERS:
                check_writable(self.args.output / name)
        for source in self.inputs:
            source.connect(server_of(model).needs)
        served = sum(position.frames for position in self.progress.positions if not position.live)
        with tqdm(desc="Finding the place", total=served, unit="frame", leave=False, disable=not served) as bar:
            for source in self.inputs:
                source.seek(stops, bar.update)

    def begin(self) -> None:
        """Take the output over, and save once, so that a fault in saving shows before the first frame."""
        args, progress = self.args, self.progress
        self.checkpoint.hold()
        if not progress.saved:
            self.checkpoint.forget()
            progress.batch_size = min(args.batch_size or server_of(self.model).engine.task.batch_size, args.save_every)
        self.checkpoint.write(progress)
        if progress.replaces and not progress.saved:
            for path in (args.output / name for name in _OUTPUTS):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
        for folder in (args.output, self.checkpoint.folder):
            for partial in folder.glob(".*.swiftta-partial"):
                partial.unlink(missing_ok=True)
        self.predictions = self.cleanup.enter_context(closing(Predictions(self.table, progress.written)))
        self._save(_GOING)

    def serve(self, stops: Sequence[int]) -> None:
        args, progress, tally = self.args, self.progress, self.progress.tally
        totals = [source.total for source in self.inputs]
        total = sum(filter(None, totals)) if all(totals) else None
        saved, size = tally.frames, progress.batch_size
        coming = batches(self.inputs, size, stops)
        with tqdm(total=total, initial=tally.frames + tally.skipped, unit="frame") as bar:
            while True:
                try:
                    if (batch := next(coming, None)) is None:
                        break
                    results = self._predict(batch)
                except Exception:  # both change nothing if they fail, so the bank still agrees with the progress
                    self._save("The run failed after these frames.")
                    raise
                self._record(batch, results)
                for _, message in batch.skips:
                    bar.write(f"swiftta: skipped: {printable(message)}", file=sys.stderr)
                if dropped := sum(position.dropped for position in progress.positions):
                    bar.set_postfix(dropped=dropped, refresh=False)
                bar.update(len(batch.frames) + len(batch.skips))
                if tally.frames + size - saved > args.save_every:
                    self._save(_GOING)
                    saved = tally.frames
        self._save(STOPPED if stops else "")

    def _predict(self, batch: Batch) -> Sequence[Result]:
        if not batch.frames:
            return []
        streams = [source.stream for source, _ in batch.frames if source.stream is not None] or None
        images = [frame for _, frame in batch.frames]
        kept = {"top_k": self.args.top_k, "threshold": self.args.threshold}
        return self.model.predict(images, stream=streams, batch_size=self.progress.batch_size, **kept)

    def _record(self, batch: Batch, results: Sequence[Result]) -> None:
        tally, classes = self.progress.tally, server_of(self.model).engine.task.classes
        labels = [classes[index] for index in range(len(classes))]
        for (source, frame), result in zip(batch.frames, results, strict=True):
            row, picture = describe(frame, result, self._column(source), labels, self.args.output)
            source.position.advance(frame)
            if source.position.frames > source.position.rows:
                self.predictions.add(row)
                source.position.rows += 1
            tally.add(frame, result, picture, self._column(source))
        for source, message in batch.skips:
            source.position.last_skips += [message] if source.ended else []
            tally.skip(message)
        tally.note_experts(self.model.experts)

    def _save(self, ending: str) -> None:
        """`ending` says why the run is not finished, if it is not."""
        progress, predictions = self.progress, self.predictions
        predictions.sync()
        progress.written, progress.checksum = predictions.size, predictions.checksum
        progress.saved, progress.finished = True, not ending
        self.checkpoint.write(progress, None if self.args.mode == "disabled" else self.model.save_pretrained)
        if self.alone:
            page = report.html(progress.tally, self.feeds(), self.model, self.args.model, ending)
            write_atomically(self.args.output / PAGE, page)

    def feeds(self) -> list[report.Feed]:
        return [
            report.Feed(source.stream, title(source.source), source.position.rows, source.position.dropped)
            for source in self.inputs
        ]


def _settings(args: argparse.Namespace, processes: int) -> dict[str, Any]:
    """What the results depend on. The device is left out, so that a run can move to another."""

    def place(name: str | None) -> str | None:
        return str(Path(name).resolve()) if name and Path(name).exists() else name

    flags = (
        "revision",
        "subfolder",
        "size",
        "shortest_edge",
        "dtype",
        "mode",
        "format",
        "top_k",
        "threshold",
        "batch_size",
    )
    return {
        "MODEL_OR_BANK": place(args.model),
        "INPUT": [identity(source) for source in args.inputs],
        "the number of processes": processes,
        "--calibrate": args.calibrate and str(Path(args.calibrate).resolve()),
        "--set": dict(args.set),
        "--stream": args.stream or None,
        **{f"--{name.replace('_', '-')}": vars(args)[name] for name in flags},
    }
