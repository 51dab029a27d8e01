"""The cases that `recipes/speed.py` times.

Time does not depend on what an image shows. So a domain is a tiled pattern, and a bank is put
together in the state to be timed, not learnt. Every call checks that it did the work that it stands for.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...config import SwiTTAConfig
from ...experts.bank import Bank
from ...experts.course import SMOOTHING_IMAGES, Course
from ...routing.router import Domains, memory, place
from ...serving import server_of
from ...state import State
from ...tasks import CLASSIFICATION
from ...wrapper import SwiTTAWrapper
from ..methods.ours import Source
from ..methods.tent import Tent

#: The number is how many experts the bank holds. A batch's images are spread over all of them.
CASES = ("tent", "learning-1", "learning-32", "settled-32", "frozen-1", "frozen-32")
MOST_EXPERTS = 32
_SETTLED = Course(measured=SMOOTHING_IMAGES, best=1e9, settled=True)


class Workloads:
    def __init__(self, base: SwiTTAWrapper, size: tuple[int, int], checkpointing: bool = False) -> None:
        self.base, self.size, self.generator = base, size, torch.Generator().manual_seed(0)
        engine = server_of(base).engine
        has_blocks = checkpointing and engine.targets.blocks(engine.network)
        self.config = SwiTTAConfig(checkpointing=True if has_blocks else None)
        tiles = torch.randn(MOST_EXPERTS, 3, 4, 4, generator=self.generator)
        self.tiles = tiles - tiles.mean(1, keepdim=True)  # of even brightness, or all its images would be one scene
        self.shown = 0
        if not base.is_calibrated:
            count = engine.task.advised_images
            base.calibrate(self._images([0], 0) for _ in range(count))
        self.calibration = server_of(base).keeper.state.calibrated()
        examples = (self._images([domain], 1) for domain in range(MOST_EXPERTS))
        with torch.no_grad():
            described = [engine.describer({"pixel_values": pixels}) for pixels in examples]
        router = engine.router(self.calibration)
        self.centroids = place(router.space, torch.cat(described), torch.zeros(MOST_EXPERTS))

    def _noise(self, count: int) -> Tensor:
        return 0.05 * torch.randn(count, 3, *self.size, generator=self.generator)

    def _images(self, domains: list[int], strength: float | Tensor) -> Tensor:
        height, width = self.size
        tiled = self.tiles[domains].repeat(1, 1, height // 4 + 1, width // 4 + 1)[..., :height, :width]
        # Each is a scene of its own, with too much contrast for the exposure and too much structure for noise.
        coarse = torch.randn(len(domains), 1, 16, 16, generator=self.generator)
        scene = 0.8 * torch.nn.functional.interpolate(coarse, self.size, mode="bilinear")
        return (scene + strength * tiled + self._noise(len(domains))).to(self.base.device)

    def batch(self, case: str, size: int) -> Tensor:
        self.shown += size
        strength = 1 + 0.1 * torch.linspace(-1, 1, size)[:, None, None, None]
        return self._images([(self.shown + row) % _experts_of(case) for row in range(size)], strength)

    def case(self, name: str) -> Callable[[Tensor], Tensor]:
        if name == "plain":
            return Source.bare(self.base.model)
        if name == "tent":
            return Tent(copy.deepcopy(self.base.model), 1e-6, adam=self.base.task != CLASSIFICATION)
        kind, count = name.partition("-")[0], _experts_of(name)
        model = SwiTTAWrapper(self.base.model, self.config, image_processor=self.base.image_processor)
        model.mode = "frozen" if kind == "frozen" else "adapt"
        expert = replace(
            server_of(model).engine.learner.new_expert(None), course=_SETTLED if kind == "settled" else Course()
        )
        width, centroids = self.centroids.shape[1], self.centroids[:count]
        scatter = torch.randn(memory(width), width, generator=self.generator) / width**0.5
        recent = centroids[torch.arange(len(scatter)) % count] + scatter
        known = torch.cat([torch.zeros(1, width), centroids])
        domains = Domains(
            tuple(range(count + 1)), (100,) * (count + 1), known, recent, scatter.square().sum(1), count + 1
        )
        bank = Bank(domains, dict.fromkeys(range(1, count + 1), expert))
        server_of(model).keeper.commit(lambda _: State(self.calibration, bank, {}))

        def call(pixels: Tensor) -> Tensor:
            before = sum(expert.images for expert in model.experts)
            out = model(pixels)
            taught = sum(expert.images for expert in model.experts) - before
            if not out.expert_ids.all() or taught != (0 if kind == "frozen" else len(pixels)):
                raise ValueError(f"{name}: not every image reached its expert, so the time would flatter it.")
            # The router forgets this batch, so that the bank stays as it was put together.
            experts = {i: server_of(model).keeper.state.bank.experts.get(i, expert) for i in bank.experts}
            server_of(model).change_bank(lambda _: Bank(domains, experts))
            return out.logits

        return call


def _experts_of(case: str) -> int:
    return int(case.partition("-")[2] or 1)
