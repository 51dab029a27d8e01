"""The real streams' table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hf_swiftta.evaluation.alarms import alarms
from hf_swiftta.hub.card import literal, table

COLUMNS = {
    "unadapted": "Unadapted",
    "autocontrast": "Auto-contrast",
    "recentre": "Re-centring",
    "before_cfa": "Ours before CFA",
    "ours": "Ours",
}


def report(records: Sequence[Mapping[str, Any]]) -> str:
    header = ["Model", "Stream", "Images", *COLUMNS.values(), "Gain", "Created", "Withdrawn", "Cost"]
    lines = [
        [
            *(record["model"], record["stream"], record["images"]),
            *(f"{record['errors'][name]:.1f}" if name in record["errors"] else "-" for name in COLUMNS),
            "{points:+.1f} ({low:+.1f} to {high:+.1f})".format(**record["gain"]),
            *(record["experts_created"], record["experts_withdrawn"], f"{record['cost']:.2f}"),
        ]
        for record in records
    ]
    notes = dict.fromkeys(
        literal(f"{r['model']}, {r['stream'].removesuffix(', second half')}. {line}")
        for r in records
        for line in (*r.get("notes", ()), *alarms(r["experts"]))
    )
    legend = (
        "Errors in percent; in low light and on cameras, disagreement with the unadapted model in good light. "
        "The gain is over unadapted, with its paired 95% interval. Created and withdrawn count experts, and the cost "
        "is in plain forward passes, all over the whole stream."
    )
    return "\n\n".join([table(header, lines), legend, *notes])
