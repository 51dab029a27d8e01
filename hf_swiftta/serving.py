"""Calls on a model: their mode, CFA's contexts, and the one commit that ends each."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .calibration import calibrate
from .engine import Engine
from .forward import ExpertTable, Frames, Pass, Tables
from .frozen import FrozenModel, folded
from .media import processors
from .media.clean import calibration_pixels
from .media.footage import read_frames
from .media.images import batched_inputs
from .media.picture import Needs, Picture
from .media.placement import Placement
from .media.scale import Screen
from .method import cfa
from .method.bank import Bank
from .method.expert import Expert, ExpertSummary, checked_name
from .method.router import SOURCE
from .models.edits import Hook
from .outputs import Route, SwiTTAOutput
from .state import Keeper, State
from .step import Step, frozen_step, step
from .tasks.base import Batch, Cut, rows_of

_LOG = logging.getLogger("hf_swiftta")
DEFAULT_STREAM = "default"
UNADAPTED = Route(SOURCE, False, SOURCE)
NO_GRAPH = (
    "A SwiTTAWrapper keeps state and decides in Python, so a trace of it would hold one route for all images. "
    "Trace model.export_frozen() instead, or write an ONNX file with `swiftta export`."
)
MORE_ROOM = "A larger max_experts keeps them apart."
THIN = 64  # pixels. A side below this may be less than a model's strides need
Streams = str | Sequence[str] | None


class Prepared(NamedTuple):
    """A batch of the right form, whose values have yet to be judged."""

    inputs: Batch
    screen: Screen

    def checked(self) -> Batch:
        self.screen.check(self.screen.readings.cpu())
        return self.inputs


def server_of(wrapper: Any) -> Server:
    """The one way into a wrapper, for the rest of this package."""
    return wrapper._server


class Server:
    def __init__(self, engine: Engine, keeper: Keeper, processor: Any) -> None:
        self.engine, self.keeper, self.processor = engine, keeper, processor
        self._tables: Tables | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tables": None}

    def fork(self) -> Server:
        """One that starts where this one stands and learns apart from it. States are values, so nothing is copied."""
        engine, state = self.snapshot()
        return Server(engine, Keeper(state, self.keeper.mode), self.processor)

    def snapshot(self) -> tuple[Engine, State]:
        with self.keeper.committing:
            return self.engine, self.keeper.state

    def tables(self, engine: Engine, state: State) -> Tables:
        """The last ones, unless the engine, the calibration or the model's device has changed."""
        if not ((tables := self._tables) and tables.serves(engine, state.calibrated())):
            self._tables = tables = Tables(engine, state.calibrated())
        return tables

    # Inputs

    @property
    def needs(self) -> Needs:
        return processors.needs_of(self.processor, self.engine.network.channels, self._try_shape)

    @torch.no_grad()
    def _try_shape(self, shape: torch.Size) -> None:
        inputs = self.prepare({"pixel_values": torch.zeros(1, *shape)}).inputs
        if min(shape[1:]) < THIN:
            self.engine.task.run(inputs)

    def preprocess(self, image: Picture) -> Batch:
        if self.processor is None:
            raise ValueError(
                "This wrapper has no image processor, so it takes only pixel_values. "
                "Set model.image_processor, or pass image_processor= when you wrap the model."
            )
        return processors.inputs_of(self.processor, image, self.engine.network.channels)

    def _batches(self, images: Iterable[Batch], size: int) -> Iterator[Prepared]:
        """Some processors give a mask that their models have no use for."""
        names = ("pixel_values", "pixel_mask") if self.engine.task.pads else ("pixel_values",)
        wanted = ({name: image[name] for name in names if name in image} for image in images)
        return map(self.prepare, batched_inputs(wanted, size))

    def prepare(self, given: Batch) -> Prepared:
        network, calibration = self.engine.network, self.keeper.state.calibration
        if network.model.training:
            network.model.eval()
        ends = processors.ends_of(self.processor, network.channels)
        ends = calibration.black_and_white if ends is None and calibration else ends
        inputs = self.engine.task.inputs(given, self.processor)
        return Prepared(inputs, Screen(given["pixel_values"], inputs["pixel_values"], ends))

    def calibrate(self, clean: Any, reset: bool, max_images: int, credit: str | None) -> None:
        with self.keeper.writing:
            if self.experts and not reset:
                raise ValueError(
                    f"This wrapper has {len(self.experts)} experts, learnt against its present calibration. "
                    "Pass reset=True to calibrate anew and lose them."
                )
            images = calibration_pixels(clean, self.preprocess, self.needs, max_images)
            batches = map(Prepared.checked, self._batches(images, self.engine.task.batch_size))
            ends = processors.black_and_white(self.processor, self.engine.network.channels)
            calibration = replace(calibrate(self.engine, batches, ends), credit=credit)
            self.keeper.commit(lambda state: State(calibration, state.bank.emptied(), {}))

    # Calls

    @torch.compiler.disable(reason=NO_GRAPH)
    @torch.inference_mode(False)
    def call(self, given: Batch, stream: Streams) -> SwiTTAOutput:
        batch = self.prepare(given)
        streams = _streams(stream, len(batch.inputs["pixel_values"]))
        return self._output(*self._serve([batch], streams, lambda _, row: row))

    def call_compiled(self, given: Batch, stream: Streams) -> SwiTTAOutput:
        """The same under `torch.compile`, which makes one graph of a frozen router and network."""
        begun = self._begin_if_frozen(given)
        if begun is None:
            return self.call(given, stream)
        table, bank, frames, screen = begun
        with torch.no_grad():
            done = table.predict(frames)
        return self._finished(table, bank, frames, done, screen, stream)

    @torch.compiler.disable(reason=NO_GRAPH)
    @torch.inference_mode(False)
    def _begin_if_frozen(self, given: Batch) -> tuple[ExpertTable, Bank, Frames, Screen] | None:
        if self.keeper.mode != "frozen" or "pixel_mask" in (batch := self.prepare(given)).inputs:
            return None
        engine, state = self.snapshot()
        table = self.tables(engine, state).of(state.bank)
        return table, state.bank, table.preprocess(batch.inputs), batch.screen

    @torch.compiler.disable
    @torch.inference_mode(False)
    def _finished(
        self, table: ExpertTable, bank: Bank, frames: Frames, done: Pass, screen: Screen, stream: Streams
    ) -> SwiTTAOutput:
        ended = frozen_step(table, bank, frames, done, screen)
        alone = [rows_of(ended.outputs, row) for row in range(len(ended.routes))]
        results = self._commit(alone, ended.routes, self._for_cfa(ended), _streams(stream, len(alone)), None)
        return self._output(results, alone, ended.routes)

    def _output(self, results: list[Batch], alone: list[Batch], routes: list[Route]) -> SwiTTAOutput:
        outputs = {name: torch.stack([row[name] for row in alone]) for name in alone[0]}
        in_context = None if results is alone else torch.stack([row["logits"] for row in results])
        return self.engine.task.output(outputs, in_context, routes)

    def predict(self, images: Any, stream: Streams, cut: Cut, batch_size: int) -> list[Any]:
        task = self.engine.task
        names = _streams(stream, len(stream) if isinstance(stream, Sequence) and not isinstance(stream, str) else 1)
        # These grow with the frames, since only reading tells how many a file has.
        sizes: list[tuple[tuple[int, int], Placement]] = []
        places: list[tuple[str, int, float | None]] = []
        streams: list[str] = []

        def pixels() -> Iterator[Batch]:
            for frame, name in zip(read_frames(images, self.needs), itertools.cycle(names or [DEFAULT_STREAM])):
                inputs = self.preprocess(frame.picture)
                sizes.append((frame.size, task.placement(self.processor, frame.picture)))
                places.append((frame.source, frame.number, frame.seconds))
                streams.append(name)
                yield inputs
            if not sizes:
                raise ValueError("predict() got no images.")
            _streams(stream, len(sizes))

        batches = self._batches(pixels(), batch_size)
        results, _, routes = self._serve(batches, streams, lambda index, row: task.keep(row, *sizes[index]))
        return [
            task.result(kept, route, cut)._placed(*place)
            for kept, route, place in zip(results, routes, places, strict=True)
        ]

    def _serve(
        self, batches: Iterable[Prepared], streams: list[str], keep: Callable[[int, Batch], Batch]
    ) -> tuple[list[Batch], list[Batch], list[Route]]:
        """Run batches and commit once. Returns what `keep` made of each image, after and before CFA, and the routes."""
        keeper, mode = self.keeper, self.keeper.mode
        alone: list[Batch] = []
        routes: list[Route] = []
        seen: list[tuple[Tensor, Tensor]] = []
        with keeper.writing if mode == "adapt" else nullcontext():
            engine, start = self.snapshot()
            bank = start.bank
            for batch in batches:
                if mode == "disabled":
                    with torch.no_grad():
                        outputs = engine.task.run(batch.checked())
                    done = Step(outputs, [UNADAPTED] * len(outputs["logits"]), bank)
                else:
                    done = step(self.tables(engine, start), bank, batch.inputs, batch.screen, learn=mode == "adapt")
                alone += [keep(len(routes) + row, rows_of(done.outputs, row)) for row in range(len(done.routes))]
                routes += done.routes
                seen += self._for_cfa(done)
                bank = done.bank
            if mode == "adapt" and keeper.state.bank is not start.bank:  # by this thread, which holds the lock
                raise ValueError("The bank was changed while predict() read its images. Use predict_stream() for that.")
            results = self._commit(alone, routes, seen, streams, bank if mode == "adapt" else None)
        self._report(start.bank, bank)
        return results, alone, routes

    def _for_cfa(self, done: Step) -> list[tuple[Tensor, Tensor]]:
        """Each frame's logits and thumbnail on the host, if CFA is to see them."""
        if done.logits is None or done.thumbnails is None or self.engine.settings.cfa == "off":
            return []
        return list(zip(done.logits, done.thumbnails, strict=True))

    def _commit(
        self,
        alone: list[Batch],
        routes: list[Route],
        seen: list[tuple[Tensor, Tensor]],
        streams: list[str],
        bank: Bank | None,
    ) -> list[Batch]:
        """Apply CFA, and keep its contexts and the new bank. Returns the frames in context."""
        aggregate = cfa.aggregator(self.engine.settings) if seen else None
        results = alone

        def advance(state: State) -> State:
            nonlocal results
            contexts = state.contexts
            if aggregate:
                # A fixed camera's frames agree about their background, and what differs is the event. While it looks as
                # it did at calibration there is no shift to mend, so the model's own answers stand.
                as_calibrated = [state.calibrated().few_scenes and route == UNADAPTED for route in routes]
                logits, thumbnails = zip(*seen, strict=True)
                with torch.autocast("cpu", enabled=False):
                    smoothed, contexts = aggregate(contexts, logits, streams, torch.stack(thumbnails), as_calibrated)
                results = [{"logits": new, "frame_logits": own} for new, own in zip(smoothed, logits, strict=True)]
            return State(state.calibration, bank or state.bank, contexts)

        self.keeper.commit(advance)
        self.keeper.tallies.add(streams, routes, self.engine.settings.max_streams)
        return results

    def _report(self, before: Bank, after: Bank) -> None:
        """Log what has become of an expert, once."""
        for expert_id, expert in after.experts.items():
            earlier = before.experts.get(expert_id) or Expert({})
            was, now = earlier.health, expert.health
            for gone in (i for i in expert.merged if i not in earlier.merged):
                _LOG.warning("The bank is full, so expert %d was merged into expert %d. %s", gone, expert_id, MORE_ROOM)
            if now.fault and not was.fault:
                _LOG.warning("Expert %d was withdrawn: %s", expert_id, now.alarm(self.engine.task.verdicts))
            elif now.only_answer not in (None, was.only_answer):
                _LOG.warning("Expert %d: %s", expert_id, now.alarm(self.engine.task.verdicts))
            if was.fault and not now.fault:
                _LOG.info("Expert %d serves again.", expert_id)

    # The bank

    @property
    def experts(self) -> tuple[ExpertSummary, ...]:
        return self.keeper.state.bank.summaries(self.engine.task.verdicts)

    @torch.inference_mode(False)
    def change(self, change: Callable[[State], State], engine: Engine | None = None) -> None:
        """Between two learning calls. A state that was learnt on other layers comes with its `engine`."""

        def both(state: State) -> State:
            state, self.engine = change(state), engine or self.engine
            return state

        with self.keeper.writing:
            self.keeper.commit(both)

    def change_bank(self, change: Callable[[Bank], Bank]) -> None:
        self.change(lambda state: replace(state, bank=change(state.bank)))

    @torch.inference_mode(False)
    @torch.no_grad()
    def export_frozen(self) -> FrozenModel:
        engine, state = self.snapshot()
        return FrozenModel(self.tables(engine, state).of(state.bank))

    @torch.inference_mode(False)
    @torch.no_grad()
    def folded(self, model: nn.Module, expert_id: int) -> tuple[Any, list[Hook]]:
        engine, state = self.snapshot()
        return folded(model, self.tables(engine, state), state.bank, expert_id)


def _streams(stream: Streams, images: int) -> list[str]:
    if stream is None or isinstance(stream, str):
        stream = [DEFAULT_STREAM if stream is None else stream] * images
    if not isinstance(stream, Sequence):
        raise TypeError(f"stream must be a name or a list of names, got {stream!r}.")
    if len(stream) != images:
        raise ValueError(f"stream has {len(stream)} names for {images} images. Give one name, or one an image.")
    return [checked_name("A stream's name", name) for name in stream]
