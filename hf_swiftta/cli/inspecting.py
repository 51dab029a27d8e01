"""`swiftta inspect`: what a bank holds, or what would be adapted in a model."""

from __future__ import annotations

import argparse
import json

from .. import summary
from ..hub import card, loading, remote
from ..hub.manifest import Manifest
from ..serving import server_of
from ..wrapper import SwiTTAWrapper
from .terminal import printable


def run(args: argparse.Namespace) -> int:
    package = loading.Place.find(args.bank, args.revision, args.subfolder, remote.Access()).bank()
    if package is None:
        where = {"revision": args.revision, "subfolder": args.subfolder}
        server = server_of(SwiTTAWrapper.from_pretrained(args.bank, **where, **dict(args.set)))
        facts, lines = summary.facts(server), summary.lines(server)
    elif args.set:
        raise ValueError(f"--set goes with a model, and {args.bank} is a bank.")
    else:
        facts, lines = package.manifest.model_dump(), _of_bank(package.manifest)
    print(json.dumps(facts, indent=2) if args.json else "\n".join(map(printable, lines)))
    return 0


def _of_bank(listed: Manifest) -> list[str]:
    origin, settings = listed.base.origin, listed.settings
    lines = [
        f"Base model:   {origin.id or origin.path or 'not named'} ({listed.base.architecture}, {listed.base.dtype})",
        f"Calibration:  {listed.calibration.images} clean images",
        f"Method:       preset {settings.preset}, router {settings.router}, CFA {settings.cfa}",
        f"Files:        {sum(record.bytes for record in listed.files) / 1e6:.1f} MB, format {listed.format_version}, "
        f"{'with' if listed.resume else 'without'} resume state",
        f"Experts:      {len(listed.experts)} of at most {settings.max_experts}",
    ]
    if listed.experts:
        lines += ["", *card.table(*card.expert_table(listed), escape=printable).split("\n")]
    return lines
