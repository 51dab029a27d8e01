"""The detection streams' tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hf_swiftta.evaluation.alarms import alarms
from hf_swiftta.evaluation.boxes import SURE
from hf_swiftta.hub.card import literal, table
from hf_swiftta.tasks.detection import THRESHOLD

Records = Sequence[Mapping[str, Any]]


def report(records: Records) -> str:
    return "\n\n".join([*_precision(records), *_mistakes(records), *_learning(records)])


def _precision(records: Records) -> list[str]:
    first = records[0]["rows"][0]
    header = ["Stream", "Images", *first["ap"], *(f"Served, {title}" for title in first["share_served_by_experts"])]
    lines = [
        [
            *(record["stream"] + row["part"], row["images"]),
            *(f"{ap:.1f}" if record["true_boxes"] else "-" for ap in row["ap"].values()),
            *(f"{share:.0%}" for share in row["share_served_by_experts"].values()),
        ]
        for record in records
        for row in record["rows"]
    ]
    legend = (
        "AP in percent, at IoUs of 0.5 to 0.95. For mixed corruptions it is the mean of theirs. On a camera, the truth "
        f"is the unadapted model's boxes above {SURE} by day. Served is the share of frames that an expert served."
    )
    return [table(header, lines), legend]


def _mistakes(records: Records) -> list[str]:
    lines = [
        [record["stream"], title, record["true_boxes"], own["missed"], own["false"]]
        for record in records
        for title, own in record["mistakes"].items()
    ]
    legend = (
        f"Of boxes above {THRESHOLD}, at an IoU of 0.5. A true box is missed if none matches it. A box is false if it "
        f"matches no daylight box above {THRESHOLD}."
    )
    return [table(["Stream", "Method", "True boxes", "Missed", "False"], lines), legend] if lines else []


def _learning(records: Records) -> list[str]:
    runs = [(record["stream"], title, facts) for record in records for title, facts in record["learning"].items()]
    lines = [
        [
            *(stream, title, own["experts_created"], own["experts_withdrawn"], f"{own['cost']:.2f}"),
            "{median_of_ratios:.3f} ({ratio_of_sums:.3f})".format(**own["frozen"]) if "frozen" in own else "-",
        ]
        for stream, title, own in runs
    ]
    header = ["Stream", "Method", "Created", "Withdrawn", "Cost, learning", "Cost, frozen"]
    legend = (
        "Costs are in plain forward passes. The frozen one is the median of the frames' ratios (the ratio of sums)."
    )
    notes = [literal(f"{stream}, {title}. {line}") for stream, title, own in runs for line in alarms(own["experts"])]
    return [table(header, lines), legend, *notes] if lines else []
