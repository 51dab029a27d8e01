"""What must hold of any wrapped model, and a table of which architectures it holds for."""

from __future__ import annotations

import copy
import itertools
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from hf_swiftta.config import SwiTTAConfig
from hf_swiftta.hub.card import table
from hf_swiftta.models.calling import Caller
from hf_swiftta.models.form import tensor_in
from hf_swiftta.serving import server_of
from hf_swiftta.wrapper import SwiTTAWrapper

from .miniatures import as_if_trained, images, miniature

CLEAN_IMAGES, BATCH, BATCHES = 100, 8, 24
NARROWED = 0.95  # of the gap with the norms left alone


class Broken(Exception):
    """A model broke the contract."""


class Finding(NamedTuple):
    task: str
    experts: str  # what they hold
    norms: int
    gap: float  # as a share of that with the norms left alone


def check(model: Any, side: int, **fields: Any) -> Finding:
    """It wraps, calibrates, founds an expert, narrows its gap, exports it, resumes exactly, and can be disabled."""
    with tempfile.TemporaryDirectory() as scratch:
        if not isinstance(model, transformers.PreTrainedModel):
            return _check(model, copy.deepcopy(model), copy.deepcopy(model), side, Path(scratch), fields)
        # All three are loaded: the last bit of a product can depend on how its weights are aligned in memory.
        model.save_pretrained(base := Path(scratch, "base"))
        loaded, untouched = (type(model).from_pretrained(base) for _ in range(2))
        return _check(loaded, untouched, None, side, Path(scratch), fields)


def _check(model: nn.Module, untouched: nn.Module, base: Any, side: int, scratch: Path, fields: Any) -> Finding:
    untouched.requires_grad_(False).eval()
    probe = images(2, side, 1, shifted=True)
    # An untrained model gives nearly one answer, for which the witness would withdraw its expert.
    wrapper = SwiTTAWrapper(model, SwiTTAConfig(guard=False, **fields))
    if not server_of(wrapper).engine.targets.statistics:
        # A detector's deltas are off unless they are asked for. At a full pace, the gap is of the same frames as below.
        wrapper = SwiTTAWrapper(model, SwiTTAConfig(guard=False, layer_norms=True, settle_after=0, **fields))
    wrapper.calibrate(images(CLEAN_IMAGES, side, 0))
    wrapper.save_pretrained(scratch / "calibrated")
    # An expert's first gap is of few images, and may fall by chance. So the measure is a twin with idle norms.
    targets = server_of(wrapper).engine.targets
    idle: dict[str, Any] = {"test_share": 1e-9} if targets.statistics else {"layer_norms": False}
    control = SwiTTAWrapper.from_pretrained(scratch / "calibrated", base_model=model, **idle)
    for seed, each in itertools.product(range(BATCHES), (wrapper, control)):
        each(images(BATCH, side, 100 + seed, shifted=True))
    _require(wrapper.experts, "It founds no expert.")
    last, without = (max(each.experts, key=lambda expert: expert.images).gap or 0.0 for each in (wrapper, control))
    _require(last < NARROWED * without, f"Its gap is {last:.3g}, and {without:.3g} with its norms left alone.")

    with wrapper.disabled():
        _require(torch.equal(wrapper(probe).logits, _plain(untouched, probe)), "Disabled, it is not the base model.")
    with wrapper.frozen():
        served = wrapper(probe[:1])
    _require(not torch.allclose(served.frame_logits, _plain(untouched, probe[:1])), "Its expert changes nothing.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Expert .* (shifts features|filters each image)")
        exported = _plain(wrapper.export_expert(int(served.expert_ids)), probe[:1])
    _require(torch.dist(exported, served.frame_logits) < 1e-3 * exported.norm(), "Its exported expert differs.")

    wrapper.save_pretrained(scratch / "bank")
    resumed = SwiTTAWrapper.from_pretrained(scratch / "bank", base_model=base)
    for seed in range(3):
        pixels = images(BATCH, side, 200 + seed, shifted=True)
        _require(torch.equal(resumed(pixels).logits, wrapper(pixels).logits), "It does not resume exactly.")
    kind = "statistics" if targets.statistics else "deltas"
    return Finding(wrapper.task, kind, len(targets.norms), last / without)


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Broken(otherwise)


@torch.no_grad()
def _plain(model: nn.Module, pixels: Tensor) -> Any:
    return tensor_in(Caller(model)(pixels))


def survey(architectures: Iterable[str]) -> str:
    """A Markdown table, and a sentence that sums it up."""
    rows: list[list[object]] = []
    for name in architectures:
        try:
            model, side = miniature(name)
            found = check(as_if_trained(model, side), side)
            rows.append([name, "yes", f"{found.experts} of {found.norms} norms", f"{found.gap:.2f}"])
        except Exception as error:  # whatever it is, it is this row's finding
            rows.append([name, "no", " ".join(str(error).split())[:160] or type(error).__name__, ""])
    working = sum(row[1] == "yes" for row in rows)
    header = ["Architecture", "Works", "Its experts hold, or why not", "Gap left"]
    return f"{table(header, rows)}\n\n{working} of {len(rows)} work: {working / len(rows):.0%}."
