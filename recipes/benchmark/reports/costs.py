"""What methods cost in plain passes, as a table's cells."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..scoring.metrics import mean_of

COST_COLUMNS = ("Plain passes", "In the last sixth")


def cost_cells(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    means = (mean_of(run[key] for run in runs) for key in ("cost", "late_cost"))
    return ["-" if mean is None else f"{mean:.2f}" for mean in means]
