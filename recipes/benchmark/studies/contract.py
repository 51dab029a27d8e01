"""What must hold of any wrapped model, and a table of which architectures it holds for."""

from __future__ import annotations

import copy
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from hf_swiftta.config import SwiTTAConfig
from hf_swiftta.hooks import Taps, install
from hf_swiftta.hub.card import table
from hf_swiftta.models.calling import Caller
from hf_swiftta.models.form import tensor_in
from hf_swiftta.models.points import Point
from hf_swiftta.serving import server_of
from hf_swiftta.wrapper import SwiTTAWrapper

from .miniatures import as_if_trained, images, miniature

CLEAN_IMAGES, BATCH, BATCHES = 100, 8, 10
NARROWED = 0.95  # of the gap that the base model leaves


class Broken(Exception):
    """A model broke the contract."""


class Finding(NamedTuple):
    task: str
    corrections: tuple[str, ...]  # that its expert holds
    norms: int
    batch_norms: bool  # whether those store statistics
    gap: float  # that it leaves at those norms, as a share of the base model's


def check(model: Any, side: int, **fields: Any) -> Finding:
    """It wraps, calibrates, creates an expert that narrows the gap, exports it, resumes and can be disabled.

    An untrained classifier gives nearly one answer, and the defaults then correct little or nothing. So it need not
    narrow the gap until it is checked once more, and told that the classes are even.
    """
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
    wrapper = SwiTTAWrapper(model, SwiTTAConfig(**fields))
    wrapper.calibrate(images(CLEAN_IMAGES, side, 0))
    for seed in range(BATCHES):
        wrapper(images(BATCH, side, 100 + seed, shifted=True))
    _require(wrapper.experts, "It creates no expert.")
    for expert in wrapper.experts:
        _require(not expert.withdrawn, f"Its expert is withdrawn. {expert.alarm}")
    with wrapper.disabled():
        _require(torch.equal(wrapper(probe).logits, _plain(untouched, probe)), "Disabled, it is not the base model.")
    with wrapper.frozen():
        served = wrapper(probe[:1])
    _require(served.expert_ids.all(), "Its expert does not serve its domain.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Expert .* (shifts features|filters each image)")
        folded = wrapper.export_expert(int(served.expert_ids))
    exported = _plain(folded, probe[:1])
    _require(torch.dist(exported, served.frame_logits) < 1e-3 * exported.norm(), "Its exported expert differs.")

    (engine, state), config = server_of(wrapper).snapshot(), wrapper.swiftta_config
    names = {module: name for name, module in model.named_modules()}
    outlets = {names[norm.outlet.module]: norm.outlet for norm in engine.targets.norms.values()}
    gap = _gap(folded, untouched, outlets, side)
    cautious = engine.task.one_class and config.class_shares is None
    _require(cautious or not torch.allclose(exported, _plain(untouched, probe[:1])), "Its expert changes nothing.")
    if not cautious and outlets and (config.norm_statistics or config.layer_norms):
        _require(gap < NARROWED, f"Its expert leaves {gap:.2f} of the gap at its norms.")

    wrapper.save_pretrained(scratch / "bank")
    resumed = SwiTTAWrapper.from_pretrained(scratch / "bank", base_model=base)
    for seed in range(2):
        pixels = images(BATCH, side, 200 + seed, shifted=True)
        _require(torch.equal(resumed(pixels).logits, wrapper(pixels).logits), "It does not resume exactly.")
    if cautious:
        return _check(model, untouched, base, side, scratch / "even", {**fields, "class_shares": "even"})
    held = tuple(name for name, own in state.bank.get(int(served.expert_ids)).state.items() if own)
    return Finding(wrapper.task, held, len(engine.targets.norms), bool(engine.targets.statistics), gap)


def _gap(adapted: nn.Module, base: nn.Module, outlets: Mapping[str, Point], side: int) -> float:
    """How far the norms' channels' means are from those of the same images unshifted, over how far the base's are."""

    def means(model: nn.Module, shifted: bool) -> Tensor:
        seen, taps, pixels = dict[str, Tensor](), Taps(), images(4 * BATCH, side, 2, shifted)

        def keep(name: str, hidden: Tensor) -> None:
            seen[name] = outlets[name].tokens(hidden, len(pixels)).mean((0, 1))

        install(map(model.get_submodule, outlets))
        for name, point in outlets.items():
            replace(point, module=model.get_submodule(name)).tap(taps, partial(keep, name))
        with taps:
            _plain(model, pixels)
        return torch.cat(list(seen.values()))

    if not outlets:
        return 1.0
    clean = means(base, False)
    return float(torch.dist(means(adapted, True), clean) / torch.dist(means(base, True), clean))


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
            rows.append([name, "yes", ", ".join(found.corrections), f"{found.gap:.2f}"])
        except Exception as error:  # whatever it is, it is this row's finding
            rows.append([name, "no", " ".join(str(error).split())[:160] or type(error).__name__, ""])
    working = sum(row[1] == "yes" for row in rows)
    header = ["Architecture", "Works", "Its experts hold, or why not", "Gap left"]
    return f"{table(header, rows)}\n\n{working} of {len(rows)} work: {working / len(rows):.0%}."
