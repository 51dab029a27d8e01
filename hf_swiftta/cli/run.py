"""`swiftta run`: the loop, and how it ends."""

from __future__ import annotations

import argparse
import itertools
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from tqdm import tqdm

from ..backbones import backbone_for
from ..backbones.base import CLASSIFICATION
from ..evaluation.alarms import alarms
from ..hub.folder import write_atomically
from ..media.footage import Footage, open_footage
from ..media.processors import needs_of
from ..wrapper import SwiTTAWrapper
from .predictions import PICTURE_FOLDERS, Predictions
from .report import Report

SKIPPED = 3  # the exit status when some input could not be read
_OUTPUTS = ("predictions.csv", "predictions.jsonl", "report.html", *PICTURE_FOLDERS)


def printable(text: object) -> str:
    """Text with no control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def prepare(args: argparse.Namespace) -> Footage:
    """Check the input and the output, before the model is loaded."""
    if any(args.input.resolve().is_relative_to((args.output / name).resolve()) for name in PICTURE_FOLDERS):
        raise ValueError(f"{args.input} is where this run would write its own pictures. Choose another --output.")
    footage = open_footage(args.input, exclude=[args.output / name for name in PICTURE_FOLDERS])
    earlier = [name for name in (*_OUTPUTS, "bank") if (args.output / name).exists()]
    if earlier and not args.overwrite:
        raise ValueError(f"{args.output} already holds {earlier[0]}. Choose another --output, or pass --overwrite.")
    return footage


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that the batch in hand is finished and saved. A second one acts at once."""
    received: list[int] = []
    outer = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def note(number: int, _: Any) -> None:
        received.append(number)
        signal.signal(number, outer[signal.Signals(number)])

    for number in outer:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in outer.items():
            signal.signal(number, handler)


def run(model: SwiTTAWrapper, footage: Footage, args: argparse.Namespace) -> int:
    batch_size = min(args.batch_size or (16 if model.task == CLASSIFICATION else 1), args.save_every)
    labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
    needs = needs_of(model.image_processor, backbone_for(model.model).channels)
    report = Report(model, args.model, args.input.resolve().name)
    args.output.mkdir(parents=True, exist_ok=True)
    if (args.output / "report.html").exists():  # then these are an earlier run's, and not the user's own
        for path in (args.output / name for name in _OUTPUTS):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    with (
        _stop_requests() as stops,
        closing(Predictions(args.output, args.format, labels)) as predictions,
        tqdm(total=footage.total, unit="frame") as progress,
    ):

        def skip(message: str) -> None:
            progress.write(f"swiftta: skipped: {printable(message)}", file=sys.stderr)
            progress.update()
            report.skip(message)

        def save(ending: str) -> None:
            predictions.sync()
            if model.mode == "adapt":
                model.save_pretrained(args.output / "bank")
            write_atomically(args.output / "report.html", report.html(ending))

        frames, saved, ending = footage.frames(skip, needs), 0, "The run failed after these frames."
        try:
            while not stops and (batch := list(itertools.islice(frames, batch_size))):
                results = model.predict(batch, stream=args.stream, top_k=args.top_k, batch_size=batch_size)
                for index, frame in enumerate(batch):
                    report.add(frame, results[index], predictions.add(frame, results[index]))
                report.note_experts()
                progress.update(len(batch))
                if predictions.rows + batch_size - saved > args.save_every:
                    save("The run was still going when this was written.")
                    saved = predictions.rows
            ending = "The run was stopped early." if stops else ""
        finally:
            save(ending)

    unread = f", {report.skipped} unreadable" if report.skipped else ""
    withdrawn = sum(expert.withdrawn for expert in model.experts)
    idle = f", {withdrawn} withdrawn" if withdrawn else ""
    counts = f"Frames: {predictions.rows}{unread}. Experts: {len(model.experts)}{idle}."
    for alarm in alarms(map(vars, model.experts)):
        print(printable(alarm))
    print(*filter(None, [counts, ending, f"See {args.output / 'report.html'}"]))
    return 128 + stops[0] if stops else SKIPPED if report.skipped else 0
