"""Trials of what surrounds the method, on a tiny model: saves that overlap or are killed, and memory."""

from __future__ import annotations

import copy
import io
import itertools
import multiprocessing
import random
import time
import warnings
from collections.abc import Iterator
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers
from PIL import Image

from hf_swiftta.hub import folder
from hf_swiftta.hub.card import table
from hf_swiftta.media import processors
from hf_swiftta.wrapper import SwiTTAWrapper

from ..costs import peak_memory

SIDE = 32
HELD, SPELL = 8, 256  # in the endless stream: frames of one scene, and scenes of one domain
DOMAINS = 48  # more than a bank holds, so that it never stops creating and merging


def frames(domain: int | None, count: int, seed: int) -> np.ndarray:
    """Smooth random pictures, under a fine pattern that stands for a domain."""
    coarse = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    pixels = 0.3 * torch.nn.functional.interpolate(coarse, (SIDE, SIDE), mode="bilinear")
    if domain is not None:
        tile = torch.randn(3, 2, 2, generator=torch.Generator().manual_seed(1000 + domain))
        pixels += 0.25 * (tile / tile.std()).repeat(1, SIDE // 2, SIDE // 2)
    return ((pixels.clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy()


def tiny_model() -> SwiTTAWrapper:
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.ViTConfig(image_size=SIDE, patch_size=8, num_labels=10, initializer_range=0.1, **shape)
    processor = processors.plain(size={"height": SIDE, "width": SIDE})
    model = SwiTTAWrapper(transformers.ViTForImageClassification(config), image_processor=processor)
    model.calibrate(frames(None, 100, 0))
    return model


def _strangers() -> list[SwiTTAWrapper]:
    """Two wrappers, neither of which started from the other's bank."""
    start = tiny_model()
    models = [copy.deepcopy(start) for _ in range(2)]
    for domain, model in enumerate(models):
        model.predict(frames(domain, 48, 1))
    return models


def _found(place: Path, models: list[SwiTTAWrapper]) -> list[int | None]:
    """Which model's bank a folder holds, and then each replaced bank in it. None is one that is not whole."""

    def whose(bank: Path) -> int | None:
        with warnings.catch_warnings(action="error"):
            try:
                experts = SwiTTAWrapper.from_pretrained(bank, base_model=models[0].model).experts
            except (OSError, ValueError, Warning):
                return None
        return next((index for index, model in enumerate(models) if model.experts == experts), None)

    return [whose(place), *(whose(path.parent) for path in place.glob(f"{folder.REPLACED}/*/*.json"))]


def _save(models: list[SwiTTAWrapper], place: Path, start: Barrier, forever: bool) -> None:
    with warnings.catch_warnings(action="ignore"):
        start.wait()
        for model in itertools.cycle(models) if forever else models:
            model.save_pretrained(place)


def overlapping_saves(scratch: Path, count: int) -> str:
    """Two processes save different banks to one folder at the same moment."""
    models, context, whole, first = _strangers(), multiprocessing.get_context("fork"), 0, 0
    for trial in range(count):
        place, start = scratch / str(trial), context.Barrier(2)
        writers = [context.Process(target=_save, args=([model], place, start, False)) for model in models]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
        found = _found(place, models)
        whole += found in ([0, 1], [1, 0]) and not any(writer.exitcode for writer in writers)
        first += found[0] == 0
    return f"Both banks were whole after {whole} of {count} pairs of saves. The first writer's was on top in {first}."


def killed_saves(scratch: Path, count: int) -> str:
    """A process saves two banks to one folder in turn, and is killed at a random moment."""
    models, context, chance, whole, first = _strangers(), multiprocessing.get_context("fork"), random.Random(0), 0, 0
    with warnings.catch_warnings(action="ignore"):
        for model in models:
            began = time.perf_counter()
            model.save_pretrained(scratch)
    one_save = time.perf_counter() - began
    for _ in range(count):
        start = context.Barrier(2)
        writer = context.Process(target=_save, args=(models, scratch, start, True))
        writer.start()
        start.wait()
        time.sleep(chance.uniform(0, 8 * one_save))
        saving = writer.is_alive()
        writer.kill()
        writer.join()
        found = _found(scratch, models)
        whole += saving and set(found) == {0, 1}
        first += found[0] == 0
    return f"Both banks were whole after {whole} of {count} kills. The first was on top after {first}."


def long_stream(_: Path, count: int) -> str:
    """Frames through `predict_stream` while it learns."""

    def endless() -> Iterator[np.ndarray]:
        for seed in itertools.count():
            yield from frames(seed % DOMAINS, SPELL, seed).repeat(HELD, 0)

    model, process, part, rows = tiny_model(), psutil.Process(), max(1, count // 10), []
    results = model.predict_stream(endless(), batch_size=64)
    for done in range(part, count + 1, part):
        began = time.process_time()
        served = sum(1 for _ in itertools.islice(results, part))
        each, resident = 1000 * (time.process_time() - began) / served, process.memory_info().rss / 1e6
        created = max((expert.id for expert in model.experts), default=0)
        rows.append([f"{done:,}", f"{each:.2f}", f"{resident:.0f}", len(model.experts), created])
    return table(["Frames", "CPU time a frame (ms)", "Memory (MB)", "Experts", "Created"], rows, str)


def large_photos(scratch: Path, count: int) -> str:
    """A folder of 48-megapixel photos through `predict`."""
    model, rows = tiny_model(), []
    model.image_processor = processors.resized(model.image_processor, 224, 224)
    for kind in ("JPEG", "PNG"):
        data, place = io.BytesIO(), scratch / kind
        Image.fromarray(frames(None, 1, 0)[0]).resize((8000, 6000)).save(data, kind, compress_level=1)
        place.mkdir()
        for index in range(count):
            (place / f"{index}.{kind.lower()}").write_bytes(data.getvalue())
        with peak_memory() as peak:
            served = len(model.predict(place))
        rows.append([kind, served, f"{peak[0] / 1e9:.2f}"])
    return table(["Format", "Photos", "The process's peak memory (GB)"], rows, str)
