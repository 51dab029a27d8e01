"""One model on the real streams: the baselines, which are cached, and our method, timed against plain passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from hf_swiftta.config import SwiTTAConfig
from hf_swiftta.evaluation.subject import Subject
from hf_swiftta.wrapper import SwiTTAWrapper

from ..costs import Yardstick
from ..datasets.real import Stream
from ..datasets.reels import Reel
from ..methods.autocontrast import autocontrast
from ..methods.ours import Source, bank_facts, expert_ids, head_start
from ..methods.recentre import Recentre
from ..runner import Batch, Runner
from ..scoring.real import kept_of, rows
from . import head
from .cache import Cache, identity_of, packed, unpacked
from .headless import Headless


@dataclass(frozen=True)
class Options:
    fields: Mapping[str, Any]  # of `SwiTTAConfig`
    dtype: str | None
    device: torch.device
    attention: str | None
    batch_size: int | None
    time_every: int
    resume: bool  # whether our own finished passes are reused, as the baselines' always are


class Benchmark:
    def __init__(self, name: str, options: Options, cache: Cache, source: Reel | None) -> None:
        self.name, self.options, self.cache, self.source = name, options, cache, source
        self.headless = Headless.find(name)
        self.base = self._subject(self._load())
        self.identity = identity_of(self.base.model, options.attention)
        self._headed: tuple[str, Subject, Tensor] | None = None
        self._calibrated: tuple[object, Subject] | None = None

    def _load(self) -> SwiTTAWrapper:
        if self.headless:
            classifier, processor = self.headless.load(self.options.dtype)
            model = SwiTTAWrapper(classifier, SwiTTAConfig(**self.options.fields), image_processor=processor)
        else:
            model = SwiTTAWrapper.from_pretrained(self.name, dtype=self.options.dtype, **self.options.fields)
        if self.options.attention:
            model.model.set_attn_implementation(self.options.attention)
        return model.to(self.options.device)

    def _subject(self, model: SwiTTAWrapper) -> Subject:
        return Subject(model, self.options.batch_size)

    def takes(self, stream: Stream) -> bool:
        if self.headless:
            return stream.own_head is not None
        return self.base.classifies or stream.segmented

    def check(self, stream: Stream) -> None:
        """Refuse now what would fail later."""
        if stream.calibration is None and not self.base.model.is_calibrated and self.source is None:
            raise ValueError(f"No calibration ships for {self.name}. Name clean photos with --source.")
        if not isinstance(stream.truth, Reel) and stream.own_head is None:
            highest, classes = max(map(max, stream.truth)), len(self.base.names.labels)
            if highest >= classes:
                raise ValueError(f"{stream.name} is labelled with class {highest}, but {self.name} has {classes}.")

    def run(self, stream: Stream) -> list[dict[str, Any]]:
        """The stream's rows of the table."""
        subject, identity, clean = self.base, (self.identity, None), None
        if stream.calibration is not None and stream.own_head is not None:
            subject, clean = self._with_own_head(stream.calibration, torch.tensor(stream.own_head))
            identity = (self.identity, (stream.calibration.about, stream.own_head))  # type: ignore[assignment]

        def plain(reel: Reel) -> Tensor:
            made = self.cache.get("plain", (identity, reel.about), lambda: self._plain(subject, reel, stream.name))
            return made["kept"]

        order = torch.arange(len(stream.reel)) if stream.order is None else torch.from_numpy(stream.order)
        unadapted = plain(stream.reel)[order]
        kept = {"unadapted": unadapted, "autocontrast": plain(stream.reel.changed(autocontrast))[order]}
        if subject.classifies and (source := stream.calibration or self.source):
            recentre = Recentre()
            recentre.calibrate(plain(source) if clean is None else clean)
            kept["recentre"] = recentre(unadapted)
        twins = plain(stream.truth)[order] if isinstance(stream.truth, Reel) else None

        calibration = stream.calibration or (None if subject.model.is_calibrated else self.source)
        own = (asdict(subject.model.swiftta_config), subject.batch_size, calibration and calibration.about)
        ours = self.cache.get(
            "ours",
            (identity, self.name, stream.reel.about, order.tolist(), own),
            lambda: self._adapt(self._calibrated_on(subject, calibration), stream, order.tolist()),
            reuse=self.options.resume,
        )
        kept |= {name: ours[name] for name in ("before_cfa", "ours")}
        facts = unpacked(ours["facts"])
        return [{"model": self.name, **row, **facts} for row in rows(stream, order.numpy(), kept, twins)]

    def _with_own_head(self, photos: Reel, labels: Tensor) -> tuple[Subject, Tensor]:
        """A copy of the model with a head fitted on the photos, and its logits for them."""
        if self._headed is None or self._headed[0] != photos.about:

            def fit() -> dict[str, Tensor]:
                batches = _shown(self.base, self.base.unadapted, photos, "fitting the head")
                features = head.head_inputs(self.base.model.model, batches)
                fitted = head.fitted(features, labels)
                return fitted | {"logits": features @ fitted["weight"].T + fitted["bias"]}

            fitted, loaded = self.cache.get("head", (self.identity, photos.about, labels.tolist()), fit), self._load()
            head.install(loaded.model, fitted["weight"], fitted["bias"])
            config = SwiTTAConfig(**self.options.fields)
            model = SwiTTAWrapper(loaded.model, config, image_processor=loaded.image_processor)
            self._headed = photos.about, self._subject(model), fitted["logits"]
        return self._headed[1:]

    def _calibrated_on(self, subject: Subject, reel: Reel | None) -> Subject:
        """The latest calibration is kept, since neighbouring streams share one."""
        if reel is None:
            return subject
        if self._calibrated is None or self._calibrated[0] != (subject, reel.about):
            model = subject.fresh()
            frames = reel.part(slice(None, None, -(-len(reel) // 512) or 1)).frames
            model.calibrate((frame() for frame in tqdm(frames, "calibrating", leave=False)), reset=True)
            self._calibrated = (subject, reel.about), self._subject(model)
        return self._calibrated[1]

    def _plain(self, subject: Subject, reel: Reel, title: str) -> dict[str, Tensor]:
        batches = _shown(subject, subject.unadapted, reel, f"{title}, a baseline")
        return {"kept": torch.cat([kept_of(batch.logits, batch.pixels) for batch in batches])}

    def _adapt(self, subject: Subject, stream: Stream, order: list[int]) -> dict[str, Tensor]:
        model, before_cfa, after_cfa, routes, seconds = subject.fresh(), [], [], [], 0.0
        started_with, notes = expert_ids(model), head_start(model)
        plain = Yardstick(Source.bare(model.model), self.options.time_every)
        reel = Reel([stream.reel.frames[index] for index in order], "")
        for batch in _shown(subject, model, reel, stream.name, before=plain):
            before_cfa.append(kept_of(batch.output.frame_logits, batch.pixels))
            after_cfa.append(kept_of(batch.logits, batch.pixels))
            routes += batch.expert_ids.tolist()
            seconds += batch.seconds
        facts = {
            **bank_facts(model, routes, started_with),
            "notes": notes,
            "cost": seconds / len(routes) / plain.per_image,
            "plain_seconds_per_image": plain.per_image,
        }
        return {
            "before_cfa": torch.cat(before_cfa),
            "ours": torch.cat(after_cfa),
            "routes": torch.tensor(routes),
            "facts": packed(facts),
        }


def _shown(
    subject: Subject, method: Callable[[Tensor], Any], reel: Reel, title: str, before: Yardstick | None = None
) -> Iterator[Batch]:
    model = subject.model
    runner = Runner(model.image_processor, subject.batch_size, model.device, subject.channels, model.dtype)
    return runner.run(method, (frame() for frame in tqdm(reel.frames, title, unit="image", leave=False)), before=before)
