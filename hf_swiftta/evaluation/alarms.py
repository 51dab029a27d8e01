"""What is wrong with an expert, in the words that every summary and report uses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any


def alarms(experts: Iterable[Mapping[str, Any]]) -> list[str]:
    """A line for each expert that was withdrawn or has an alarm. An expert is the fields of its `ExpertSummary`."""
    return [
        f"Expert {expert['id']}{' was withdrawn' if expert['withdrawn'] else ''}"
        + (f": {expert['alarm']}" if expert["alarm"] else ".")
        for expert in experts
        if expert["withdrawn"] or expert["alarm"]
    ]


def alarms_of_runs(runs: Iterable[Mapping[str, Any]]) -> list[str]:
    return [f"Seed {run['seed']}. {line}" for run in runs for line in alarms(run["experts"])]
