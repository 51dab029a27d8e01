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
from ..engine import Engine
from ..experts import image_filter, lessons
from ..experts.bank import Bank
from ..experts.course import Course
from ..experts.head import Offset
from ..experts.learner import Expert, Tensors
from ..experts.standing import HEARD, WINDOW, Standing
from ..exposure import Exposure
from ..models.network import Network
from ..models.targets import Targets
from ..presets import unsuited
from ..routing.grouping import FAINT_GROUP
from ..routing.router import SOURCE, Domains, memory
from ..routing.scenes import OPEN_SCENES, Scenes
from ..source import Calibration
from ..state import State
from ..statistics import MAX_RANK, SourceSpace
from . import migrations
from .fingerprint import Fingerprint
from .manifest import (
    MAX_TENSOR_BYTES,
    BaseRecord,
    CalibrationRecord,
    CourseRecord,
    ExpertRecord,
    FileRecord,
    Manifest,
    OffsetRecord,
    Origin,
    StandingRecord,
    damaged,
)

_RECORDED = ("name", "images", "steps", "first_gap", "gap", "pinned", "shallow", "score")
_LATER = ("norm_levels", "blocks")  # the parts of a learner's source that format 1 did not measure
_EVIDENCE = {"hearings": HEARD, "answers": WINDOW}  # a standing's tensors, and their most rows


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

    def targets(self, network: Network) -> Targets:
        """The layers that it was learnt on."""
        layout = self.manifest.layout
        targets = Targets.recorded(network, [str(key) for key, _ in layout], self.manifest.route)
        if targets is None or layout != [[key, norm.width] for key, norm in targets.norms.items()]:
            raise damaged(self.where, "its layout does not list the layers of this model")
        return targets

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
        "source.pictures": torch.tensor(calibration.pictures),
        **(_under("source.exposure", vars(calibration.exposure)) if calibration.exposure else {}),
        **_under("source", {"head": calibration.head, "spectrum": calibration.spectrum}),
    }
    resume = {"router.recent": domains.recent, "router.recent_distances": domains.recent_distances}
    resume |= {**_under("router.scenes", vars(domains.scenes)), "router.scores": torch.tensor(domains.scores)}
    resume |= {f"contexts.{index}": context for index, context in enumerate(state.contexts.values())}
    records = []
    for expert_id, routed in zip(domains.ids[1:], domains.counts[1:], strict=True):
        expert = bank.experts[expert_id]
        tensors |= _under(
            f"experts.{expert_id}", {**expert.tensors, "marks": expert.marks, "spectrum": expert.spectrum}
        )
        resume |= _under(f"experts.{expert_id}", expert.resume)
        standing, offset = dict(vars(expert.standing)), expert.offset
        resume |= _under(f"standing.{expert_id}", {name: standing.pop(name) for name in _EVIDENCE})
        tensors |= {f"experts.{expert_id}.offset": offset.mean} if offset else {}
        records.append(
            ExpertRecord(
                id=expert_id,
                routed=routed,
                merged=list(expert.merged),
                course=CourseRecord(**vars(expert.course)),
                standing=StandingRecord(**standing),
                offset=OffsetRecord(scenes=offset.scenes, extent=offset.extent) if offset else None,
                **{name: getattr(expert, name) for name in _RECORDED},
            )
        )

    files: dict[str, bytes] = {}
    network = engine.network
    manifest = Manifest(
        format_version=migrations.FORMAT_VERSION,
        config=dataclasses.asdict(engine.settings),
        base=BaseRecord(
            origin=origin,
            architecture=network.architecture,
            task=engine.task.name,
            dtype=str(network.dtype).removeprefix("torch."),
            fingerprint=fingerprint.signs,
        ),
        image_processor=image_processor,
        calibration=CalibrationRecord(**{name: getattr(calibration, name) for name in CalibrationRecord.model_fields}),
        layout=[list(layer) for layer in engine.learner.layout().items()],
        route=engine.targets.route,
        experts=records,
        next_id=domains.next_id,
        streams=list(state.contexts) if resume_state else [],
        results={name: float(value) for name, value in results.items()},
        tensors=_add(files, "bank", tensors),
        resume=_add(files, "resume", resume) if resume_state else None,
    )
    return Package(manifest, files)


def _under(prefix: str, tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items() if tensor is not None}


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

    def __init__(self, package: Package, record: FileRecord, network: Network) -> None:
        self.tensors, self.where, manifest = package.tensors(record), package.where, package.manifest
        try:
            for migration in migrations.since(manifest.format_version):
                (migration.tensors if record == manifest.tensors else migration.resume)(self.tensors, network, manifest)
        except migrations.MISSHAPEN as error:
            raise damaged(
                self.where, f"{record.name} is not of format {manifest.format_version} ({error!r:.80})"
            ) from error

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

    def take_any(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        return self.take(name, shape) if name in self.tensors else None

    def take_like(self, prefix: str, template: Tensors) -> dict[str, Tensor]:
        return {name: self.take(f"{prefix}.{name}", tuple(t.shape), t.dtype) for name, t in template.items()}

    def take_rows(self, name: str, none: Tensor, most: int) -> Tensor:
        """A tensor like `none`, with up to `most` rows."""
        return self.take(name, (self.rows(name, most), *none.shape[1:]), none.dtype)

    def finish(self) -> None:
        if self.tensors:
            raise damaged(self.where, f"it holds the unknown tensor {next(iter(self.tensors))!r:.80}")


def decode(package: Package, engine: Engine) -> State:
    """The state in a package, under the package's own settings, for the layers that `engine` adapts."""
    manifest, targets = package.manifest, package.targets(engine.network)
    settings, own = manifest.settings, engine.settings
    other = [
        name
        for name in ("head_module", "multi_label")
        if (getattr(settings, name) or None) != (getattr(own, name) or None)
    ]
    if other or targets != engine.targets:
        raise ValueError(
            f"The bank at {package.where} was made with another {' and '.join(other) or 'choice of layers'} than this "
            "wrapper has. Load it with from_pretrained, under its own config."
        )
    if unsuited(vars(settings), engine.task, targets):
        raise damaged(package.where, "its config turns on a part that this model has no place for")
    engine = engine.under(settings)
    width = engine.point_width
    shelf = _Shelf(package, manifest.tensors, engine.network)
    shelf.take("base.magnitudes", None)
    calibration = _calibration(shelf, manifest, engine)

    blank, experts = engine.learner.new_expert(None), {}
    for record in manifest.experts:
        tensors = shelf.take_like(f"experts.{record.id}", blank.tensors)
        offset = None
        if record.offset:
            offset = Offset(shelf.take(f"experts.{record.id}.offset", engine.head.shape), **record.offset.model_dump())
        experts[record.id] = Expert(
            tensors,
            engine.learner.new_expert(Expert(tensors, {})).resume,
            merged=tuple(record.merged),
            course=Course(**record.course.model_dump()),
            standing=Standing(**record.standing.model_dump()),
            offset=offset,
            spectrum=shelf.take_any(f"experts.{record.id}.spectrum", _spectrum_shape(engine)),
            marks=shelf.take_rows(f"experts.{record.id}.marks", lessons.none(), lessons.KEPT),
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
        state = _resume(state, _Shelf(package, manifest.resume, engine.network), manifest, engine)
    for expert_id, expert in state.bank.experts.items():
        if not engine.learner.accepts(expert):
            raise damaged(package.where, f"expert {expert_id} has a count, variance or class out of range")
    return state


def _calibration(shelf: _Shelf, manifest: Manifest, engine: Engine) -> Calibration:
    rank, glance = shelf.rows("router.space.basis", MAX_RANK), engine.glance.width
    shapes = {"mean": (glance,), "basis": (rank, glance), "gain": (rank,), "scale": (), "radius": ()}
    space = SourceSpace(**{name: shelf.take(f"router.space.{name}", shape) for name, shape in shapes.items()})
    if space.scale <= 0 or space.radius <= 0:
        raise damaged(shelf.where, "the router's scale and radius must be positive")
    exposure = None
    if "source.exposure.black" in shelf.tensors:
        shapes = Exposure.shapes(engine.network.channels)
        parts = {name: shelf.take(f"source.exposure.{name}", shape) for name, shape in shapes.items()}
        exposure = Exposure(**parts, peak=shelf.take_any("source.exposure.peak", ()))
        if (exposure.black == exposure.white).any():
            raise damaged(shelf.where, "the exposure's black and white must differ")
    measured = engine.learner.source_shapes() if manifest.calibration.images else {}
    absent = tuple(part for part in _LATER if not any(name.startswith(f"source.{part}") for name in shelf.tensors))
    measured = {name: shape for name, shape in measured.items() if not name.startswith(absent)}
    return Calibration(
        **manifest.calibration.model_dump(),
        space=space,
        centre=shelf.take("router.centre", (engine.whole.width,)),
        source={name: shelf.take(f"source.{name}", shape) for name, shape in measured.items()},
        pictures=bool(shelf.take("source.pictures", (), torch.bool)),
        exposure=exposure,
        head=shelf.take_any("source.head", engine.head.shape),
        spectrum=shelf.take_any("source.spectrum", _spectrum_shape(engine)),
    )


def _spectrum_shape(engine: Engine) -> tuple[int, ...]:
    return engine.network.channels, image_filter.SIDE, image_filter.SIDE


def _resume(state: State, shelf: _Shelf, manifest: Manifest, engine: Engine) -> State:
    remembered = shelf.rows("router.recent", memory(engine.point_width))
    outlines = shelf.take_rows("router.scenes.outlines", Scenes.none().outlines, min(remembered, OPEN_SCENES))
    domains = replace(
        state.bank.domains,
        recent=shelf.take("router.recent", (remembered, engine.point_width)),
        recent_distances=shelf.take("router.recent_distances", (remembered,)),
        scenes=Scenes(outlines, shelf.take("router.scenes.changes", (len(outlines),), torch.long)),
        scores=tuple(shelf.take_rows("router.scores", torch.zeros(0), FAINT_GROUP).tolist()),
    )
    experts = {}
    for expert_id, expert in state.bank.experts.items():
        evidence: dict[str, Any] = {
            name: shelf.take_rows(f"standing.{expert_id}.{name}", getattr(expert.standing, name), most)
            for name, most in _EVIDENCE.items()
        }
        resume = shelf.take_like(f"experts.{expert_id}", expert.resume)
        experts[expert_id] = replace(expert, resume=resume, standing=replace(expert.standing, **evidence))
    contexts = {name: shelf.take(f"contexts.{index}", None) for index, name in enumerate(manifest.streams)}
    aggregator = cfa.aggregator(engine.settings)
    for name, context in contexts.items():
        if aggregator is None or not aggregator.accepts(context, engine.network.outputs):
            raise damaged(shelf.where, f"the context of stream {name!r} does not suit cfa={engine.settings.cfa!r}")
    shelf.finish()
    return State(state.calibration, Bank(domains, experts), contexts)
