"""A wrapper's state as a manifest and safetensors, and back. What is read is checked as a stranger's file."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .. import cfa
from ..engine import Calibration, Engine
from ..experts.bank import Bank
from ..experts.course import Course
from ..experts.learner import Expert, Tensors
from ..router import MEMORY, SOURCE, Domains
from ..state import State
from ..statistics import MAX_RANK, SourceSpace
from .fingerprint import Fingerprint
from .manifest import (
    FORMAT_VERSION,
    MAX_TENSOR_BYTES,
    BaseRecord,
    CalibrationRecord,
    CourseRecord,
    ExpertRecord,
    FileRecord,
    Manifest,
    Origin,
    damaged,
)

_RECORDED = ("name", "images", "steps", "first_gap", "gap", "pinned")


@dataclass(frozen=True)
class Package:
    """A whole bank in memory."""

    manifest: Manifest
    files: Mapping[str, bytes]
    where: str = "memory"  # for messages

    def tensors(self, record: FileRecord) -> dict[str, Tensor]:
        try:
            return safetensors.torch.load(self.files[record.name])
        except (safetensors.SafetensorError, KeyError) as error:
            raise damaged(self.where, f"{record.name} is not a safetensors file ({error})") from error

    def fingerprint(self) -> Fingerprint:
        magnitudes = self.tensors(self.manifest.tensors).get("base.magnitudes")
        if magnitudes is None:
            raise damaged(self.where, "the tensor base.magnitudes is missing")
        return Fingerprint(self.manifest.base.fingerprint, magnitudes.float())


def encode(
    state: State,
    engine: Engine,
    *,
    origin: Origin,
    fingerprint: Fingerprint,
    image_processor: dict[str, Any] | None,
    resume_state: bool,
    results: Mapping[str, float],
) -> Package:
    calibration, bank, domains = state.calibrated(), state.bank, state.bank.domains
    tensors = {
        "base.magnitudes": fingerprint.magnitudes,
        "router.centroids": domains.centroids[1:],
        "router.centre": calibration.centre,
        **_under("router.space", vars(calibration.space)),
        **_under("source", calibration.source),
    }
    resume = {"router.recent": domains.recent, "router.recent_distances": domains.recent_distances}
    resume |= {f"contexts.{index}": context for index, context in enumerate(state.contexts.values())}
    records = []
    for expert_id, routed in zip(domains.ids[1:], domains.counts[1:], strict=True):
        expert = bank.experts[expert_id]
        tensors |= _under(f"experts.{expert_id}", expert.tensors)
        resume |= _under(f"experts.{expert_id}", expert.resume)
        recorded = {name: getattr(expert, name) for name in _RECORDED}
        course = CourseRecord(**vars(expert.course))
        records.append(ExpertRecord(id=expert_id, routed=routed, merged=list(expert.merged), course=course, **recorded))

    files: dict[str, bytes] = {}
    backbone = engine.backbone
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        config=dataclasses.asdict(engine.settings),
        base=BaseRecord(
            origin=origin,
            architecture=backbone.architecture,
            task=backbone.task,
            dtype=str(backbone.dtype).removeprefix("torch."),
            fingerprint=fingerprint.signs,
        ),
        image_processor=image_processor,
        calibration=CalibrationRecord(images=calibration.images, credit=calibration.credit),
        layout=[list(layer) for layer in engine.learner.layout().items()],
        experts=records,
        next_id=domains.next_id,
        streams=list(state.contexts) if resume_state else [],
        results={name: float(value) for name, value in results.items()},
        tensors=_add(files, "bank", tensors),
        resume=_add(files, "resume", resume) if resume_state else None,
    )
    return Package(manifest, files)


def _under(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _add(files: dict[str, bytes], kind: str, tensors: Tensors) -> FileRecord:
    # Cloned, since a new expert shares its parent's tensors and safetensors refuses that.
    data = safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
    if len(data) > MAX_TENSOR_BYTES:
        raise ValueError(
            f"The {kind} file would have {len(data):,} bytes, and the limit is {MAX_TENSOR_BYTES:,}. "
            "Save with resume_state=False, or lower max_experts or max_streams."
        )
    digest = hashlib.sha256(data).hexdigest()
    record = FileRecord(name=f"swiftta-{kind}-{digest[:16]}.safetensors", bytes=len(data), sha256=digest)
    files[record.name] = data
    return record


class _Shelf:
    """A file's tensors, each handed out once and only if it is what the model needs."""

    def __init__(self, package: Package, record: FileRecord) -> None:
        self.tensors, self.where = package.tensors(record), package.where

    def rows(self, name: str, most: int) -> int:
        tensor = self.tensors.get(name)
        return min(len(tensor), most) if tensor is not None and tensor.ndim else 0

    def take(self, name: str, shape: tuple[int, ...] | None, dtype: torch.dtype = torch.float32) -> Tensor:
        if name not in self.tensors:
            raise damaged(self.where, f"the tensor {name} is missing")
        tensor = self.tensors.pop(name)
        if tensor.dtype != dtype or shape not in (None, tuple(tensor.shape)):
            raise damaged(self.where, f"{name} is {tensor.dtype} {tuple(tensor.shape)}, expected {dtype} {shape}")
        if not tensor.isfinite().all():
            raise damaged(self.where, f"{name} holds NaN or infinite values")
        return tensor.clone()  # into aligned memory of its own, on which the last bit of a sum can depend

    def take_like(self, prefix: str, template: Tensors) -> dict[str, Tensor]:
        return {name: self.take(f"{prefix}.{name}", tuple(t.shape), t.dtype) for name, t in template.items()}

    def finish(self) -> None:
        if self.tensors:
            raise damaged(self.where, f"it holds the unknown tensor {next(iter(self.tensors))!r:.80}")


def decode(package: Package, engine: Engine) -> State:
    """The state in a package. `engine` must have the package's own settings."""
    manifest, width = package.manifest, engine.descriptor_width
    if manifest.layout != [list(layer) for layer in engine.learner.layout().items()]:
        raise damaged(package.where, "its layout does not list the layers of this model")
    shelf = _Shelf(package, manifest.tensors)
    shelf.take("base.magnitudes", None)

    rank, glance = shelf.rows("router.space.basis", MAX_RANK), engine.backbone.glance_width
    shapes = {"mean": (glance,), "basis": (rank, glance), "gain": (rank,), "scale": (), "radius": ()}
    space = SourceSpace(**{name: shelf.take(f"router.space.{name}", shape) for name, shape in shapes.items()})
    if space.scale <= 0 or space.radius <= 0:
        raise damaged(package.where, "the router's scale and radius must be positive")
    measured = engine.learner.source_shapes() if manifest.calibration.images else {}
    source = {name: shelf.take(f"source.{name}", shape) for name, shape in measured.items()}
    centre = shelf.take("router.centre", (engine.backbone.descriptor_width,))
    calibration = Calibration(manifest.calibration.images, space, centre, source, manifest.calibration.credit)

    blank, experts = engine.learner.new_expert(None), {}
    for record in manifest.experts:
        tensors = shelf.take_like(f"experts.{record.id}", blank.tensors)
        experts[record.id] = Expert(
            tensors,
            engine.learner.new_expert(Expert(tensors, {})).resume,
            merged=tuple(record.merged),
            course=Course(**record.course.model_dump()),
            **{name: getattr(record, name) for name in _RECORDED},
        )
    domains = replace(
        Domains.empty(width, manifest.next_id),
        ids=(SOURCE, *experts),
        counts=(0, *(record.routed for record in manifest.experts)),
        centroids=torch.cat([torch.zeros(1, width), shelf.take("router.centroids", (len(experts), width))]),
    )
    shelf.finish()
    state = State(calibration, Bank(domains, experts), {})
    if manifest.resume:
        state = _resume(state, _Shelf(package, manifest.resume), manifest, engine)
    for expert_id, expert in state.bank.experts.items():
        if not engine.learner.accepts(expert):
            raise damaged(package.where, f"expert {expert_id} has a count, variance or class out of range")
    return state


def _resume(state: State, shelf: _Shelf, manifest: Manifest, engine: Engine) -> State:
    remembered = shelf.rows("router.recent", MEMORY)
    domains = replace(
        state.bank.domains,
        recent=shelf.take("router.recent", (remembered, engine.descriptor_width)),
        recent_distances=shelf.take("router.recent_distances", (remembered,)),
    )
    experts = {
        expert_id: replace(expert, resume=shelf.take_like(f"experts.{expert_id}", expert.resume))
        for expert_id, expert in state.bank.experts.items()
    }
    contexts = {name: shelf.take(f"contexts.{index}", None) for index, name in enumerate(manifest.streams)}
    aggregator = cfa.aggregator(engine.settings)
    for name, context in contexts.items():
        if aggregator is None or not aggregator.accepts(context, engine.backbone.classes):
            raise damaged(shelf.where, f"the context of stream {name!r} does not suit cfa={engine.settings.cfa!r}")
    shelf.finish()
    return State(state.calibration, Bank(domains, experts), contexts)
