"""The end of a run of several processes: one bank, one table and one report, on the first one's machine."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ..hub import manifest
from ..hub.binding import binding_of
from ..hub.disk import write_atomically
from ..method.expert import ExpertSummary
from ..method.router import SOURCE
from ..wrapper import SwiTTAWrapper
from . import ledger, report
from .fleet import Fleet
from .predictions import Table
from .report import Feed, Tally
from .share import PAGE, Share
from .written import FOLDER, Written, checksum


def hand_in(share: Share, fleet: Fleet) -> None:
    """Send this process's results to the first."""
    output, checkpoint = share.args.output, share.checkpoint
    fleet.send((share.progress.tally, share.feeds(), share.model.experts, checkpoint.record.read_bytes()), 0)
    if fleet.receive(0):  # it cannot see this process's files
        for name in (name for entry in ledger.entries(checkpoint.ledger) for name in entry.pictures):
            with suppress(FileNotFoundError):  # the user may have deleted it
                fleet.send((name, (output / name).read_bytes()), 0)
        fleet.send(None, 0)
        fleet.send_files(checkpoint.folder, [share.table.path, *filter(Path.is_file, checkpoint.bank.glob("*"))], 0)


def collect(share: Share, fleet: Fleet, ending: str) -> tuple[Tally, list[Feed]]:
    """Merge every process's results into this one's model, and write them. The checkpoints stay as they are."""
    args, model = share.args, share.model
    with tempfile.TemporaryDirectory(dir=share.checkpoint.folder) as scratch:
        parts = [(share.table, share.progress.tally, {expert.id: expert.id for expert in model.experts})]
        feeds = {0: share.feeds()}
        for rank in range(1, fleet.size):
            tally, feeds[rank], experts, record = fleet.receive(rank)
            folder = args.output / FOLDER / str(rank)
            theirs = folder / share.checkpoint.record.name
            elsewhere = not theirs.is_file() or theirs.read_bytes() != record
            fleet.send(elsewhere, rank)
            if elsewhere:
                folder = Path(scratch, str(rank))
                while picture := fleet.receive(rank):
                    _place(share.written, *picture)
                fleet.receive_files(folder, rank)
            learnt = args.mode == "adapt" and tally.frames
            ids = model.merge(folder / "bank") if learnt else {expert.id: expert.id for expert in experts}
            parts.append(
                (Table(folder / share.table.path.name), tally, {o: ids[n] for o, n in _heirs(experts).items()})
            )

        whole, joined, heirs = Tally(), Path(scratch, "rows"), _heirs(model.experts)
        with joined.open("wb") as file:
            file.write(max(table.header() for table, _, _ in parts))
            for table, tally, ids in parts:
                new_id = _renumbering(ids, heirs)
                whole.extend(tally, new_id)
                file.writelines(table.renumbered(record, new_id) for record, _ in table.rows())
            file.flush()
            os.fsync(file.fileno())
        if args.mode == "adapt":
            _save(model, args.output / "bank", share.checkpoint.pooled)
        size = joined.stat().st_size
        share.written.claim(share.table.path.name, size, checksum(joined, size))
        joined.replace(args.output / share.table.path.name)
    in_order = [feeds[index % fleet.size][index // fleet.size] for index in range(len(args.inputs))]
    share.written.replace(PAGE, report.html(whole, in_order, model, args.model, ending))
    return whole, in_order


def _place(written: Written, name: str, data: bytes) -> None:
    """Another machine's picture. It is here already if the run has been resumed."""
    path = written.folder / name
    if not path.exists():
        written.create(name, data)
    elif path.read_bytes() != data:
        if path.stat().st_size:
            raise ValueError(f"{path} is not the picture that this run made. Move it away, and pass --resume.")
        written.replace(name, data)  # a kill left it empty


def _save(model: SwiTTAWrapper, bank: Path, note: Path) -> None:
    """A resumed run goes on from the bank in the `note`, and so need not keep it."""
    if note.exists():
        binding_of(model).lineage.read[str(note)] = note.read_text()
    model.save_pretrained(bank)
    write_atomically(note, manifest.read(bank / manifest.NAME).identity.encode())


def _heirs(experts: Iterable[ExpertSummary]) -> dict[int, int]:
    """From every id that has served to the expert that now stands for it."""
    return {old: expert.id for expert in experts for old in (expert.id, *expert.merged)}


def _renumbering(ids: dict[int, int], heirs: dict[int, int]) -> Callable[[int], int]:
    return lambda old: SOURCE if old == SOURCE else heirs.get(ids.get(old, old), old)
