"""The files that an evaluation leaves: results.json and report.html."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..hub.disk import write_atomically
from .alarms import alarms_of_runs
from .pages import render
from .run import Evaluation

RESULTS, PAGE = "results.json", "report.html"
MOST_ROWS = 40  # of a table by class or by domain


def write(folder: Path, evaluation: Evaluation, model_name: str, data_name: str) -> None:
    results = evaluation.results
    page = render(
        Path(__file__).with_name("evaluation.html.jinja"),
        **results | {"helped": evaluation.helped, "harmed": evaluation.harmed},
        model_name=model_name,
        data_name=data_name,
        alarms=alarms_of_runs(results["runs"]),
        chart=_chart(results["timeline"]),
        extremes=extremes,
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / RESULTS, (json.dumps(results, indent=2, allow_nan=False) + "\n").encode())
    write_atomically(folder / PAGE, page)


def extremes(groups: Mapping[str, Mapping[str, Any]]) -> list[tuple[str, Mapping[str, Any]]]:
    """All the groups if they are few, or else those that gained and lost the most images' worth."""
    rows = list(groups.items())
    if len(rows) > MOST_ROWS:
        rows.sort(key=lambda row: -row[1]["gain"]["points"] * row[1]["images"])
        del rows[MOST_ROWS // 2 : -MOST_ROWS // 2]
    return rows


def _chart(timeline: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each span's gain, and the gain before CFA, on an axis from `-reach` to `reach`."""
    gains = [{arm: span[arm] - span["unadapted"] for arm in ("adapted", "before_cfa")} for span in timeline]
    reach = 5 * max(1, math.ceil(max(abs(value) for gain in gains for value in gain.values()) / 5))
    return {"reach": reach, "spans": [{**span, **gain} for span, gain in zip(timeline, gains, strict=True)]}
