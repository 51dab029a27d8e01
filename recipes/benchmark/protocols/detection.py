"""One detector on its streams. The baselines keep nothing between frames, so their boxes are cached frame by frame."""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from hf_swiftta._version import __version__
from hf_swiftta.config import OVERRIDES, STRUCTURAL, SwiTTAConfig
from hf_swiftta.evaluation.subject import Subject
from hf_swiftta.hub import checkpoint, loading, remote
from hf_swiftta.media.images import spread
from hf_swiftta.media.processors import resized
from hf_swiftta.tasks.detection import Boxes, Detector
from hf_swiftta.wrapper import SwiTTAWrapper

from .. import methods
from ..costs import Yardstick, paired_cost
from ..datasets.detection import Stream
from ..datasets.reels import Reel
from ..methods.ours import Source, bank_facts
from ..runner import Batch, Runner
from ..scoring.detection import Outcome, record
from .cache import Cache, identity_of, packed, unpacked

SHORTEST_EDGE = 384
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Options:
    fields: Mapping[str, Mapping[str, Any]]  # by method
    shortest_edge: int | None
    dtype: str | None
    device: torch.device
    time_every: int
    frozen: int | None  # frames to time the frozen wrapper on
    resume: bool  # whether our own finished passes are reused, as the baselines' always are


class Benchmark:
    def __init__(self, name: str, options: Options, cache: Cache, source: Reel | None) -> None:
        self.options, self.cache, self.source = options, cache, source
        place = loading.Place.find(name, None, "", remote.Access(None, None, False))
        if place.bank():
            raise ValueError(f"{name} is a bank, but every stream starts from an empty one. Name its base model.")
        self.processor = _at_edge(place.image_processor(), options.shortest_edge)
        self.model = place.model({"dtype": options.dtype} if options.dtype else {}).to(options.device)
        base = SwiTTAWrapper(self.model, image_processor=self.processor)
        subject = Subject(base)
        if not isinstance(subject.task, Detector):
            raise ValueError(f"{name} is for {base.task}, and this recipe takes a detector.")
        self.task, self.names, self.identity = subject.task, subject.names, identity_of(base, None)
        self.runner = Runner(self.processor, 1, base.device, subject.channels, base.dtype)
        self.variants = [each for own in options.fields.items() for each in methods.variants(*own, base)]
        self.baselines = {
            title: methods.baseline(method, settings, copy.deepcopy(self.model) if method == "bn" else self.model)
            for title, method, settings in self.variants
            if method not in methods.OURS
        }

    def check(self, stream: Stream) -> None:
        """Refuse now what would fail later."""
        if len(self.baselines) == len(self.variants):
            return
        if (clean := stream.calibration or self.source) is None:
            raise ValueError(f"{stream.name} needs clean photos to calibrate on. Name their folder with --source.")
        if len(clean) < (fewest := self.task.fewest_images):
            raise ValueError(f"{stream.name} has {len(clean)} images to calibrate on, and needs at least {fewest}.")

    def kept(self, frame: Reel) -> Reel:
        """The same frame, made only once."""

        def make() -> Tensors:
            frame.frames[0]().save(file := io.BytesIO(), "PNG", compress_level=1)
            return {"png": torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)}

        def read() -> Image.Image:
            return Image.open(io.BytesIO(self.cache.get("image", frame.about, make)["png"].numpy().tobytes()))

        return Reel([read], frame.about)

    def run(self, stream: Stream) -> dict[str, Any]:
        frames, outcomes = [shot.frame for shot in stream.shots], {}
        for title, method, settings in self.variants:
            if method in methods.OURS:
                outcomes[title] = self._ours(stream, settings)
            else:
                outcomes[title] = Outcome(self._baseline(title, (method, settings), frames, stream.name))
        twins = [shot.truth for shot in stream.shots if isinstance(shot.truth, Reel)]
        return record(stream, outcomes, self._baseline("source", ("source", {}), twins, stream.name) if twins else None)

    def _shown(
        self, method: Callable[[Tensor], Any], frame: Reel, before: Yardstick | None = None
    ) -> tuple[Batch, Tensors]:
        (batch,) = self.runner.run(method, [image := frame.frames[0]()], before=before)
        found = self.task.detections(batch.logits[0], batch.output.pred_boxes[0], (image.height, image.width))
        return batch, {name: torch.from_numpy(values) for name, values in found._asdict().items()}

    def _baseline(self, title: str, about: object, frames: Sequence[Reel], stream: str) -> list[Boxes]:
        def make(frame: Reel) -> Tensors:
            return self._shown(self.baselines[title], frame)[1]

        made = (
            self.cache.get("boxes", (self.identity, about, frame.about), partial(make, frame))
            for frame in _counted(frames, f"{stream}, {title}")
        )
        return [Boxes(*(own[name].numpy() for name in Boxes._fields)) for own in made]

    def _ours(self, stream: Stream, settings: Mapping[str, Any]) -> Outcome:
        clean, frames = stream.calibration or self.source, [shot.frame for shot in stream.shots]
        assert clean is not None
        key = (self.identity, __version__, settings, clean.about, [frame.about for frame in frames])
        made = self.cache.get(
            "ours", key, lambda: self._adapt(self._calibrated(settings, clean), stream), self.options.resume
        )
        facts = unpacked(made["facts"])
        if count := self.options.frozen:
            time = partial(self._time_frozen, settings, made["bank"], list(spread(frames, count)))
            facts["frozen"] = unpacked(self.cache.get("frozen", (key, facts, count), time)["facts"])
        found = [Boxes(*own) for own in zip(*(made[name].numpy() for name in Boxes._fields), strict=True)]
        return Outcome(found, made["routes"].tolist(), facts)

    def _wrapper(self, settings: Mapping[str, Any]) -> SwiTTAWrapper:
        return SwiTTAWrapper(self.model, SwiTTAConfig(**settings), image_processor=self.processor)

    def _calibrated(self, settings: Mapping[str, Any], clean: Reel) -> SwiTTAWrapper:
        """A search over the other settings shares one calibration."""

        def make() -> Tensors:
            frames = tqdm(list(spread(clean.frames, 512)), "calibrating", leave=False)
            model.calibrate(frame() for frame in frames)
            return {checkpoint.KEY: model.get_extra_state()}

        model, shaping = self._wrapper(settings), [settings[name] for name in ("preset", *STRUCTURAL, *OVERRIDES)]
        state = self.cache.get("calibration", (self.identity, __version__, shaping, clean.about), make)
        model.load_state_dict(state, strict=False)
        return model

    def _adapt(self, model: SwiTTAWrapper, stream: Stream) -> Tensors:
        """Photos differ in size and only some get a plain pass, so the cost compares times a pixel."""
        plain, found, routes, seconds, values = Yardstick(Source(self.model), self.options.time_every), [], [], 0.0, 0
        for frame in _counted([shot.frame for shot in stream.shots], stream.name):
            batch, boxes = self._shown(model, frame, plain)
            found.append(boxes)
            routes += batch.expert_ids.tolist()
            seconds, values = seconds + batch.seconds, values + batch.pixels.numel()
        costs = {"cost": seconds / values * plain.values / plain.seconds, "plain_seconds_per_image": plain.per_image}
        return {
            **{name: torch.stack([own[name] for own in found]) for name in Boxes._fields},
            "routes": torch.tensor(routes),
            "bank": model.get_extra_state(),
            "facts": packed(bank_facts(model, routes) | costs),
        }

    def _time_frozen(self, settings: Mapping[str, Any], bank: Tensor, frames: Sequence[Reel]) -> Tensors:
        model = self._wrapper(settings)
        model.load_state_dict({checkpoint.KEY: bank}, strict=False)
        model.mode = "frozen"
        batches = self.runner.pixels(frame.frames[0]() for frame in _counted(frames, "timing"))
        cost, outputs = paired_cost(model, Source(self.model), batches)
        served = sum(bool(output.expert_ids) for output in outputs) / len(outputs)
        return {"facts": packed(cost | {"images": len(frames), "share_served_by_experts": served})}


def _counted(frames: Sequence[Reel], title: str) -> Iterator[Reel]:
    return iter(tqdm(frames, title, unit="image", leave=False))


def _at_edge(processor: Any, edge: int | None) -> Any:
    """A processor with a fixed size keeps it. The runner passes no mask on, so none may pad."""
    if processor is None:
        raise ValueError("This model has no image processor to prepare images with.")
    if getattr(processor, "do_pad", False) and getattr(processor, "pad_size", None):
        raise ValueError("This model's processor pads to a pad_size, which the recipe cannot. Use swiftta evaluate.")
    if (getattr(processor, "size", None) or {}).get("shortest_edge"):
        return resized(processor, edge or SHORTEST_EDGE)
    if edge:
        raise ValueError("This model's processor has no shortest edge to change. Leave --shortest-edge out.")
    return processor
