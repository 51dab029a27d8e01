"""The public face: `SwiTTAWrapper`."""

from __future__ import annotations

import copy
import itertools
import logging
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import cfa, hooks
from .backbones import backbone_for, take_over
from .backbones.base import CLASSIFICATION, Backbone
from .calibration import calibrate
from .config import SwiTTAConfig, changed, resolve
from .engine import Engine, Frames, Plan, Step
from .experts.bank import Bank, ExpertSummary, checked_name
from .experts.learner import Expert
from .experts.standing import Standing
from .hooks import Taps
from .hub import checkpoint, folder, loading, options, origins, placement, preprocessing, rehearsal, remote, shipped
from .hub.fingerprint import Fingerprint
from .hub.format import Package, decode, encode
from .hub.lineage import Lineage
from .media import processors
from .media.batches import frame_batches
from .media.clean import calibration_pixels
from .media.footage import ImageLike, read_frames
from .media.images import batched
from .media.picture import Needs, Picture
from .numerics import finite
from .outputs import Classification, Segmentation, SwiTTAOutput, classification, mask_at
from .router import SOURCE
from .state import Keeper, Mode, State, checked_mode
from .tallies import Route

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo

_LOG = logging.getLogger("hf_swiftta")
DEFAULT_STREAM = "default"
UNADAPTED = Route(SOURCE, False, SOURCE)
MAX_CALIBRATION_IMAGES = 4096
Streams = str | Sequence[str] | None

# `transformers.pipeline` works with the wrapper, but logs an error for any class that is not on its list.
logging.getLogger("transformers.pipelines.base").addFilter(
    lambda record: not str(record.msg).startswith("The model 'SwiTTAWrapper' is not supported for image-")
)


class SwiTTAWrapper(nn.Module):
    """Test-time adaptation around a Hugging Face ViT, DeiT or SegFormer, or a CNN with BatchNorm.

    Calling it predicts, then learns. A call either completes or changes nothing, and calls from
    several threads are safe. The base model is frozen and put in eval mode; its weights never change.

    Args:
        model: The base model.
        config: By default, our best method for this architecture.
        image_processor: Needed by `predict`, and by `calibrate` on images.
        mode: `"adapt"`, `"frozen"` or `"disabled"`.
    """

    main_input_name = "pixel_values"
    input_modalities = ("image",)

    def __init__(
        self,
        model: nn.Module,
        config: SwiTTAConfig | None = None,
        *,
        image_processor: Any = None,
        mode: Mode = "adapt",
    ) -> None:
        super().__init__()
        placement.check_model(model)
        backbone = backbone_for(model)
        if hasattr(image_processor, "data_config"):
            image_processor = processors.from_timm(image_processor.data_config)
        with torch.inference_mode(False):
            self._engine = Engine(backbone, resolve(SwiTTAConfig() if config is None else config, backbone.presets))
            self._fingerprint = Fingerprint.of(model)
            self._keeper = Keeper(self._new_state(image_processor), mode)
        self._origin, self._origin_is_a_claim, self._lineage = origins.claimed_by(model), True, Lineage()
        self.model: Any = model
        self.image_processor = image_processor
        take_over(backbone, self._engine.settings.checkpointing)
        self.eval()

    def _new_state(self, image_processor: Any) -> State:
        engine = self._engine
        calibration = shipped.calibration_for(
            engine.backbone, self._fingerprint, processors.settings_of(image_processor)
        )
        return State(calibration or engine.own_calibration(), Bank.empty(engine.point_width), {})

    @classmethod
    @torch.inference_mode(False)
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        config: SwiTTAConfig | None = None,
        mode: Mode = "adapt",
        base_model: str | os.PathLike[str] | nn.Module | None = None,
        dtype: torch.dtype | str | None = None,
        revision: str | None = None,
        subfolder: str = "",
        token: str | bool | None = None,
        cache_dir: str | Path | None = None,
        local_files_only: bool = False,
        **fields: Any,
    ) -> SwiTTAWrapper:
        """Load a base model, or a bank together with its base, from a folder or the Hub.

        Args:
            name_or_path: A Hub id or a folder.
            config: Replaces a bank's saved config.
            mode: `"adapt"`, `"frozen"` or `"disabled"`.
            base_model: For a bank: take the base from here. It must have the same weights.
            dtype: Of the base model. By default, as saved. Experts and statistics are always fp32.
            revision, subfolder, token, cache_dir, local_files_only: As in transformers.
            **fields: Fields of `SwiTTAConfig` to change, such as `cfa="off"`; and transformers' arguments for the
                base model, such as `attn_implementation`, `torch_dtype` or a `device_map` of one device.
        """
        checked_mode(mode)
        fields, for_base = options.split(fields, dtype)
        access = remote.Access(token, cache_dir, local_files_only)
        place = loading.Place.find(name_or_path, revision, subfolder, access)
        package = place.bank()
        if package is None:
            if base_model is not None:
                raise ValueError(f"base_model= goes with a bank, but {name_or_path} holds none.")
            model, origin, processor = place.model(for_base), place.origin, place.image_processor()
        else:
            processor = preprocessing.from_settings(package.manifest.image_processor, package.where)
            model, origin = loading.base_of(package, base_model, for_base, access)
        if config is None:
            config = package.manifest.settings.public() if package else SwiTTAConfig()
        wrapper = cls(model, changed(config, fields), image_processor=processor, mode=mode)
        wrapper._origin, wrapper._origin_is_a_claim = origin, False
        if package is not None:
            wrapper._restore(package)
        return wrapper

    def _restore(self, package: Package) -> None:
        state = self._adopted(self._checked(package))
        self._keeper.commit(lambda _: state)
        self._lineage.descend(package, alone=True)

    def _checked(self, package: Package) -> Package:
        if not package.fingerprint().matches(self._fingerprint):
            raise origins.mismatch(package.where, package.manifest.base.origin, self.model)
        return package

    def _decoded(self, package: Package) -> State:
        """The state in a bank, under the bank's own settings."""
        return decode(package, Engine(self._engine.backbone, package.manifest.settings))

    def _adopted(self, package: Package) -> State:
        """The same, under this wrapper's."""
        return self._decoded(package).carried_over(package.manifest.settings, self._engine.settings, self._keeper.state)

    # Calibrating and serving

    @property
    def is_calibrated(self) -> bool:
        """Whether it has source statistics: from `calibrate`, from a bank, or shipped with the package."""
        return self._keeper.state.calibration is not None

    @torch.inference_mode(False)
    def calibrate(self, clean: Any, *, reset: bool = False, max_images: int = 512, credit: str | None = None) -> None:
        """Measure what clean images look like. No labels are needed.

        Args:
            clean: A folder, a video, any images that `predict` takes, a Dataset, or pixel batches.
            reset: Agree to lose the experts, which were learnt against the old calibration.
            max_images: Use no more: evenly spaced ones if `clean` can be indexed, or else the first.
            credit: Where the images came from, for the bank's card.
        """
        _check_count("max_images", max_images, MAX_CALIBRATION_IMAGES)
        if credit is not None:
            checked_name("credit", credit, 2000)
        with self._keeper.writing:
            if self.experts and not reset:
                raise ValueError(
                    f"This wrapper has {len(self.experts)} experts, learnt against its present calibration. "
                    "Pass reset=True to calibrate anew and lose them."
                )
            images = calibration_pixels(clean, self._preprocess, self._needs, max_images)
            backbone = self._engine.backbone
            batches = map(self._prepare, batched(images, backbone.batch_size))
            ends = processors.black_and_white(self.image_processor, backbone.channels)
            calibration = replace(calibrate(backbone, self._engine.learner, batches, ends), credit=credit)
            self._keeper.commit(lambda state: State(calibration, state.bank.emptied(), {}))

    def forward(self, pixel_values: Tensor, *, stream: Streams = None) -> SwiTTAOutput:
        """Predict, then learn.

        Args:
            pixel_values: (images, channels, height, width), from the image processor, in the order seen.
            stream: A name, or one an image. Each name has its own CFA context; all share the bank.
        """
        if torch.compiler.is_compiling() and (frames := self._if_frozen(pixel_values)) is not None:
            # The network in two graphs, with the router between them.
            with torch.no_grad():
                hidden = self._engine.look(frames.pixels)
                plan, taps = self._plan_frozen(frames, hidden)
                with taps:
                    logits = self._engine.finish(frames.pixels, hidden)
            return self._call(frames.pixels, stream, (plan, logits, frames.outlines))
        return self._call(pixel_values, stream)

    @torch.compiler.disable
    def _if_frozen(self, pixel_values: Tensor) -> Frames | None:
        if self.mode != "frozen":
            return None
        return self._engine.frames(self._keeper.state.calibrated(), self._prepare(pixel_values))

    @torch.compiler.disable
    def _plan_frozen(self, frames: Frames, hidden: Tensor) -> tuple[Plan, Taps]:
        state, taps = self._keeper.state, Taps()
        plan = self._engine.plan(state.calibrated(), state.bank, frames, hidden, learn=False)
        self._engine.attach(taps, plan, plan.groups[0])
        return plan, taps

    @torch.compiler.disable
    @torch.inference_mode(False)
    def _call(
        self, pixel_values: Tensor, stream: Streams, done: tuple[Plan, Tensor, Tensor] | None = None
    ) -> SwiTTAOutput:
        if done is None:
            pixels = self._prepare(pixel_values)
            logits, frames, routes = self._serve([pixels], _streams(stream, len(pixels)), lambda _, row: row)
        else:
            frames, routes = list(finite(done[1])), done[0].routes
            logits = self._commit(frames, routes, [done[2]], _streams(stream, len(frames)), "frozen", None)
        frame_logits = torch.stack(frames)
        return SwiTTAOutput(
            logits=frame_logits.clone() if logits is frames else torch.stack(logits).to(self.device),
            frame_logits=frame_logits,
            expert_ids=torch.tensor([route.expert_id for route in routes], device=self.device),
            novel=torch.tensor([route.novel for route in routes], device=self.device),
        )

    @torch.compiler.disable
    @torch.inference_mode(False)
    def predict(
        self,
        images: ImageLike | Iterable[ImageLike],
        *,
        stream: Streams = None,
        top_k: int = 5,
        batch_size: int | None = None,
    ) -> list[Classification] | list[Segmentation]:
        """Predict, then learn, from images. Returns a list with one result a frame.

        Args:
            images: A PIL image, an RGB array, a file or its bytes, a video or a folder; or several, in the order seen.
            stream: A name, or one a frame.
            top_k: How many classes a classifier lists.
            batch_size: Images a pass. By default 16 for a classifier and 1 for a segmenter.
        """
        backbone = self._engine.backbone
        batch_size = backbone.batch_size if batch_size is None else batch_size
        _check_count("top_k", top_k)
        _check_count("batch_size", batch_size)
        names = _streams(stream, len(stream) if isinstance(stream, Sequence) and not isinstance(stream, str) else 1)
        # These grow with the frames, since only reading tells how many a file has.
        sizes: list[tuple[int, int]] = []
        places: list[tuple[str, int, float | None]] = []
        streams: list[str] = []

        def pixels() -> Iterator[Tensor]:
            for frame, name in zip(read_frames(images, self._needs), itertools.cycle(names or [DEFAULT_STREAM])):
                sizes.append(frame.size)
                places.append((frame.source, frame.number, frame.seconds))
                streams.append(name)
                yield self._preprocess(frame.picture)
            if not sizes:
                raise ValueError("predict() got no images.")
            _streams(stream, len(sizes))

        batches = map(self._prepare, batched(pixels(), batch_size))
        if self.task == CLASSIFICATION:
            logits, _, routes = self._serve(batches, streams, lambda _, logits: logits)
            return [
                classification(row, backbone.labels, top_k, route.expert_id, route.novel)._placed(*place)
                for row, route, place in zip(logits, routes, places, strict=True)
            ]
        masks, _, routes = self._serve(batches, streams, lambda index, logits: mask_at(logits, sizes[index]))
        return [
            Segmentation(mask.numpy(), route.expert_id, route.novel)._placed(*place)
            for mask, route, place in zip(masks, routes, places, strict=True)
        ]

    def predict_stream(
        self, source: Any, *, stream: str | None = None, top_k: int = 5, batch_size: int | None = None
    ) -> Generator[Classification | Segmentation, None, None]:
        """As `predict`, but it yields one result a frame, reads only as far as is asked, and keeps nothing.

        What cannot be read draws a warning, and is passed over. A live source is reconnected if it is lost, and its
        frames are dropped if the caller falls behind. Both leave gaps in the results' `frame`.

        Args:
            source: A folder, a video, a stream's URL, a camera's index or device, or any iterable of images.
            stream: The name of its CFA context.
            top_k: How many classes a classifier lists.
            batch_size: Frames a pass. By default as in `predict`, but no frame waits for the next to arrive.
        """
        _check_count("top_k", top_k)
        _check_count("batch_size", 1 if batch_size is None else batch_size)
        name = checked_name("A stream's name", DEFAULT_STREAM if stream is None else stream)
        batches = frame_batches(source, self._needs, batch_size, self._engine.backbone.batch_size)

        def results() -> Generator[Classification | Segmentation, None, None]:
            with closing(batches):
                for batch in batches:
                    yield from self.predict(batch, stream=name, top_k=top_k, batch_size=len(batch))

        return results()

    def evaluate(
        self,
        data: Any,
        *,
        masks: str | os.PathLike[str] | None = None,
        twins: str | os.PathLike[str] | None = None,
        order: str = "shuffled",
        seeds: Sequence[int] = (0,),
        batch_size: int | None = None,
    ) -> dict[str, Any]:
        """Measure what adaptation gains on your own data. Returns what `swiftta evaluate` writes to results.json.

        The wrapper is left as it was. Each seed's run starts from its present experts, and learns unless it is frozen.

        Args:
            data: A folder of `<class>/` or `<domain>/<class>/` folders, a CSV of files and labels, a
                `datasets.Dataset`, or for a segmenter a folder that holds `images/` and `masks/`.
            masks: The folder of masks, if `data` is a folder of images alone.
            twins: With no labels: a folder with a clean twin of each image, whose unadapted answer counts as right.
            order: `"shuffled"`, `"given"`, or `"runs"` of one class. A clip's frames stay together.
            seeds: One run for each, in an order of its own.
            batch_size: Images a pass. By default 16 for a classifier and 1 for a segmenter.
        """
        from .evaluation.run import evaluate  # it is built on this module

        return evaluate(self, data, masks=masks, twins=twins, order=order, seeds=seeds, batch_size=batch_size).results

    def _serve(
        self, batches: Iterable[Tensor], streams: list[str], keep: Callable[[int, Tensor], Tensor]
    ) -> tuple[list[Tensor], list[Tensor], list[Route]]:
        """Run batches and commit once. Returns what `keep` made of each image, after and before CFA, and the routes."""
        mode, keeper = self.mode, self._keeper
        frames: list[Tensor] = []
        routes: list[Route] = []
        outlines: list[Tensor] = []
        with keeper.writing if mode == "adapt" else nullcontext():
            start = keeper.state
            bank, settings = start.bank, self._engine.settings
            aggregate = cfa.aggregator(settings) if mode == "adapt" and settings.cfa_feedback else None
            in_context = aggregate.preview(start.contexts, streams) if aggregate else None
            for pixels in batches:
                if mode == "disabled":
                    with torch.no_grad():
                        step = Step(self._engine.backbone.logits(pixels), [UNADAPTED] * len(pixels), bank)
                else:
                    step = self._engine.step(start.calibrated(), bank, pixels, mode == "adapt", in_context)
                frames += [keep(index, logits) for index, logits in enumerate(step.logits, start=len(frames))]
                routes += step.routes
                outlines += [step.outlines] if step.outlines is not None else []
                bank = step.bank
            results = self._commit(frames, routes, outlines, streams, mode, bank if mode == "adapt" else None)
        _report(start.bank, bank, self._engine.backbone)
        return results, frames, routes

    def _commit(
        self,
        frames: list[Tensor],
        routes: list[Route],
        outlines: list[Tensor],
        streams: list[str],
        mode: Mode,
        bank: Bank | None,
    ) -> list[Tensor]:
        """Apply CFA, and keep its contexts and the new bank. Returns the frames in context."""
        aggregate = None if mode == "disabled" else cfa.aggregator(self._engine.settings)
        on_host = torch.stack(frames).cpu().unbind() if aggregate else ()
        results = frames

        def advance(state: State) -> State:
            nonlocal results
            contexts = state.contexts
            if aggregate:
                with torch.autocast("cpu", enabled=False):
                    results, contexts = aggregate(contexts, on_host, streams, torch.cat(outlines))
            return State(state.calibration, bank or state.bank, contexts)

        self._keeper.commit(advance)
        self._keeper.tallies.add(streams, routes, self._engine.settings.max_streams)
        return results

    @property
    def _needs(self) -> Needs:
        return processors.needs_of(self.image_processor, self._engine.backbone.channels)

    def _preprocess(self, image: Picture) -> Tensor:
        if self.image_processor is None:
            raise ValueError(
                "This wrapper has no image processor, so it takes only pixel_values. "
                "Set model.image_processor, or pass image_processor= when you wrap the model."
            )
        return processors.preprocess(self.image_processor, image, self._engine.backbone.channels)

    def _prepare(self, pixels: Tensor) -> Tensor:
        if self.model.training:
            self.model.eval()
        backbone, calibration = self._engine.backbone, self._keeper.state.calibration
        ends = processors.ends_of(self.image_processor, backbone.channels)
        if ends is None and calibration and calibration.exposure:
            ends = torch.stack([calibration.exposure.black, calibration.exposure.white])
        return backbone.prepare(pixels, processors.output_size(self.image_processor), ends)

    # Modes

    @property
    def mode(self) -> Mode:
        """`"adapt"`, `"frozen"` or `"disabled"`. Setting it holds for all threads; `.eval()` does not change it."""
        return self._keeper.mode

    @mode.setter
    def mode(self, mode: Mode) -> None:
        self._keeper.shared_mode = checked_mode(mode)

    def frozen(self) -> AbstractContextManager[None]:
        """In this thread or asyncio task: route, apply experts and CFA, but leave the bank as it is."""
        return self._keeper.local_mode("frozen")

    def disabled(self) -> AbstractContextManager[None]:
        """In this thread or asyncio task: the base model, bit for bit."""
        return self._keeper.local_mode("disabled")

    def train(self, mode: bool = True) -> SwiTTAWrapper:
        """Changes nothing that matters: the base model's dropout stays off."""
        self.training = mode
        return self

    @torch.inference_mode(False)
    def _apply(self, *arguments: Any, **keywords: Any) -> SwiTTAWrapper:
        """`.to()` and its kin, such that the moved weights still allow a backward pass."""
        return super()._apply(*arguments, **keywords)

    # Experts

    @property
    def experts(self) -> tuple[ExpertSummary, ...]:
        """Read-only summaries, the oldest first."""
        return self._keeper.state.bank.summaries(self._engine.backbone.labels)

    def stats(self) -> dict[str, dict[str, Any]]:
        """What each stream has been served, by its name, as plain data.

        A stream has `frames` and `novel_frames`, counted since the wrapper was made. Over its last 1,000 frames it
        has `novel_share`; `experts`, each with `id`, `name` and `share`; and `alarms`, each with its expert's `id`,
        `withdrawn` and `text`.
        """
        return self._keeper.tallies.report(self.experts)

    def name_expert(self, expert_id: int, name: str | None) -> None:
        """Give an expert a name, for cards and reports."""
        name = None if name is None else checked_name("An expert's name", name)
        self._change_bank(lambda bank: bank.with_expert(expert_id, replace(bank.get(expert_id), name=name)))

    def pin_expert(self, expert_id: int, pinned: bool = True) -> None:
        """Keep an expert as it is: it serves its domain, even if withdrawn, but does not learn, move or merge."""
        changes: dict[str, Any] = {"pinned": True, "standing": Standing()} if pinned else {"pinned": False}
        self._change_bank(lambda bank: bank.with_expert(expert_id, replace(bank.get(expert_id), **changes)))

    def drop_expert(self, expert_id: int) -> None:
        """Forget an expert. If its domain comes back, that gets a new one."""
        self._change_bank(lambda bank: bank.without(expert_id))

    @torch.inference_mode(False)
    def _change_bank(self, change: Callable[[Bank], Bank]) -> None:
        with self._keeper.writing:
            self._keeper.commit(lambda state: replace(state, bank=change(state.bank)))

    @torch.inference_mode(False)
    def reset(self, *, stream: str | None = None) -> None:
        """Forget all experts and contexts, but keep the calibration. With `stream`, forget that context alone."""
        if stream is None:
            with self._keeper.writing:
                self._keeper.commit(lambda state: State(state.calibration, state.bank.emptied(), {}))
        else:
            checked_name("A stream's name", stream)
            self._keeper.commit(
                lambda state: replace(state, contexts={name: c for name, c in state.contexts.items() if name != stream})
            )

    @torch.inference_mode(False)
    @torch.no_grad()
    def export_expert(self, expert_id: int) -> Any:
        """A plain copy of the base model with one expert folded in. It has no router and no CFA.

        If the expert's frames are dark or faint, the copy corrects their exposure in a hook, which is not saved.
        """
        state = self._keeper.state
        folded = self._engine.fold(state.calibrated(), state.bank.get(expert_id))
        copies: dict[int, Any] = {}
        exported = copy.deepcopy(self.model, copies)
        for tensor, value in folded:
            copies[id(tensor)].copy_(value)
        hooks.uninstall(exported)
        exposure = state.calibrated().exposure
        if exposure and self._engine.settings.exposure and state.bank.domains.lifted(expert_id):
            exported.register_forward_pre_hook(exposure.hook, with_kwargs=True)
            warnings.warn(
                f"Expert {expert_id} serves dark or faint frames, each of which is first corrected. No weights can do "
                "that, so this copy does it in a hook, which save_pretrained leaves out. For an expert that is "
                "weights alone, learn the bank with exposure=False.",
                stacklevel=4,
            )
        return exported.requires_grad_()

    # Other banks

    @torch.inference_mode(False)
    def reload(
        self,
        bank: str | os.PathLike[str],
        *,
        revision: str | None = None,
        subfolder: str = "",
        token: str | bool | None = None,
        cache_dir: str | Path | None = None,
        local_files_only: bool = False,
    ) -> None:
        """Swap in another bank's experts and calibration, while calls go on.

        The base model, processor, config, mode and streams' contexts stay. What this wrapper had learnt is replaced.

        Args:
            bank: A folder or a Hub id.
            revision, subfolder, token, cache_dir, local_files_only: As in transformers.
        """
        package = loading.bank_at(bank, revision, subfolder, remote.Access(token, cache_dir, local_files_only))
        state = self._adopted(self._checked(package))
        with self._keeper.writing:
            self._keeper.commit(lambda live: replace(state, contexts=live.contexts))
            self._lineage.descend(package, alone=True)

    @torch.inference_mode(False)
    def merge(
        self,
        bank: str | os.PathLike[str] | SwiTTAWrapper,
        *,
        revision: str | None = None,
        subfolder: str = "",
        token: str | bool | None = None,
        cache_dir: str | Path | None = None,
        local_files_only: bool = False,
    ) -> dict[int, int]:
        """Add what another bank has learnt from the same calibration. Returns the id that each of its experts has here.

        Experts for one domain are combined by the images that each has added since they parted. Others are added.

        Args:
            bank: A folder, a Hub id, or another wrapper, which is left as it is.
            revision, subfolder, token, cache_dir, local_files_only: As in transformers.
        """
        if isinstance(bank, SwiTTAWrapper):
            package = replace(bank._package(True, None), where="the other wrapper")
        else:
            package = loading.bank_at(bank, revision, subfolder, remote.Access(token, cache_dir, local_files_only))
        other = self._decoded(self._checked(package))
        with self._keeper.writing:
            try:
                state, ids = self._keeper.state.pooled(other, package.manifest.settings, self._engine)
            except ValueError as error:
                raise ValueError(f"Cannot merge the bank at {package.where}. {error}") from None
            self._keeper.commit(lambda live: replace(state, contexts=live.contexts))
            self._lineage.descend(package, alone=False)
        return ids

    # Saving

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        *,
        resume_state: bool = True,
        results: Mapping[str, float] | None = None,
    ) -> None:
        """Save the bank, atomically. Other files in the folder are left alone.

        A learnt bank there that this wrapper neither loaded nor saved is kept in `swiftta-replaced`, with a warning.

        Args:
            save_directory: Made if need be.
            resume_state: Also save optimisers, pending gradients and contexts, so that learning resumes exactly.
            results: Figures for the card, by name.
        """
        with self._lineage.saving:
            folder.write(Path(save_directory).expanduser(), self._to_store(resume_state, results), self._lineage)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        resume_state: bool = False,
        results: Mapping[str, float] | None = None,
        base_model: str | None = None,
        private: bool | None = None,
        token: str | bool | None = None,
        revision: str | None = None,
        commit_message: str | None = None,
        create_pr: bool = False,
        subfolder: str = "",
    ) -> CommitInfo:
        """Upload the bank in one commit. Base weights and images are never uploaded.

        Args:
            repo_id: Made if need be.
            resume_state, results: As in `save_pretrained`.
            base_model: The base's Hub id, if it was loaded from a folder.
            private, token, revision, commit_message, create_pr, subfolder: As in huggingface_hub.
        """
        return remote.push(
            self._to_store(resume_state, results),
            repo_id,
            base_model=base_model,
            private=private,
            token=token,
            revision=revision,
            commit_message=commit_message,
            create_pr=create_pr,
            subfolder=subfolder,
        )

    def _to_store(self, resume_state: bool, results: Mapping[str, float] | None) -> Package:
        if self._origin_is_a_claim:  # checked only now, since that reads the base's files
            self._origin, self._origin_is_a_claim = origins.traced(self._origin, self.model), False
        return rehearsal.loadable(self._package(resume_state, results), self._engine)

    def _package(self, resume_state: bool, results: Mapping[str, float] | None) -> Package:
        return encode(
            self._keeper.state,
            self._engine,
            origin=self._origin,
            fingerprint=self._fingerprint,
            image_processor=processors.settings_of(self.image_processor),
            resume_state=resume_state,
            results=results or {},
        )

    def get_extra_state(self) -> Tensor:
        """The bank with its resume state, for `state_dict`."""
        return checkpoint.packed(self._package(True, None) if self.is_calibrated else None)

    @torch.inference_mode(False)
    def _load_from_state_dict(self, entries: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        """This module's share of `load_state_dict`, its own or a parent's. It comes before the base model's."""
        with self._keeper.writing:
            new = checkpoint.Incoming.read(entries, prefix, self.model, self._fingerprint, bool(self.experts))
            state = self._adopted(new.package) if new.package else None
            if not new.fingerprint.matches(self._fingerprint):
                assign = metadata.get("assign_to_params_buffers", False)
                self.model.load_state_dict(new.weights, strict=False, assign=assign)
                self._fingerprint, self._origin, self._origin_is_a_claim = new.fingerprint, new.origin, True
            if not new.keeps_state:
                self._keeper.commit(lambda _: state or self._new_state(self.image_processor))
                self._lineage.descend(new.package, alone=True)
        entries.pop(prefix + checkpoint.KEY, None)
        super()._load_from_state_dict(entries, prefix, metadata, *rest)

    # What transformers expects of a model

    @property
    def swiftta_config(self) -> SwiTTAConfig:
        """The config in force, with every field filled in."""
        return self._engine.settings.public()

    @property
    def task(self) -> str:
        """`"image-classification"` or `"image-segmentation"`, as `transformers.pipeline` names them."""
        return self._engine.backbone.task

    @property
    def config(self) -> Any:
        """The base model's config."""
        return self.model.config

    @property
    def device(self) -> torch.device:
        return self._engine.backbone.device

    @property
    def dtype(self) -> torch.dtype:
        return self._engine.backbone.dtype

    def can_generate(self) -> bool:
        return False


def _report(before: Bank, after: Bank, backbone: Backbone) -> None:
    """Log what has gone wrong with an expert, once."""
    for expert_id, expert in after.experts.items():
        earlier = before.experts.get(expert_id) or Expert({}, {})
        was, now = earlier.standing, expert.standing
        if expert.course.rollbacks > earlier.course.rollbacks:
            _LOG.warning("Expert %d was rolled back: its gap to the source grew while it learnt.", expert_id)
        if now.fault and not was.fault:
            _LOG.warning("Expert %d was withdrawn: %s", expert_id, now.alarm(backbone.labels))
        elif now.only_answer not in (None, was.only_answer):
            _LOG.warning("Expert %d: %s", expert_id, now.alarm(backbone.labels))
        if was.fault and not now.fault:
            _LOG.info("Expert %d serves again.", expert_id)


def _streams(stream: Streams, images: int) -> list[str]:
    if stream is None or isinstance(stream, str):
        stream = [DEFAULT_STREAM if stream is None else stream] * images
    if not isinstance(stream, Sequence):
        raise TypeError(f"stream must be a name or a list of names, got {stream!r}.")
    if len(stream) != images:
        raise ValueError(f"stream has {len(stream)} names for {images} images. Give one name, or one an image.")
    return [checked_name("A stream's name", name) for name in stream]


def _check_count(name: str, value: int, most: int | None = None) -> None:
    if not isinstance(value, int) or value < 1 or value > (most or value):
        raise ValueError(f"{name} must be a whole number from 1{f' to {most}' if most else ''}, got {value!r}.")
