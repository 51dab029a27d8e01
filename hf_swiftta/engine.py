"""The parts that adapt one model under one config. It holds nothing that is learnt."""

from __future__ import annotations

import torch

from .config import Settings
from .corrections import CORRECTIONS, Correction
from .method.descriptors import describers
from .method.expert import Calibrated
from .method.router import ROUTERS, Router
from .models.targets import Targets
from .source import Calibration
from .statistics import SourceSpace
from .tasks.base import Task


class Engine:
    def __init__(self, task: Task, targets: Targets, settings: Settings) -> None:
        self.task, self.network, self.targets, self.settings = task, task.network, targets, settings
        #: All for which the model has a place, enabled or not.
        self.corrections = {
            kind.name: kind(task, targets, settings) for kind in CORRECTIONS if kind.fits(task, targets)
        }
        self.whole, self.subsampled = describers(self.network, targets)
        self.describer = self.subsampled if ROUTERS[settings.router].subsamples else self.whole
        self.point_width = 1 + self.describer.width
        # Images are routed within the model's pass, unless something may act before the router's layer.
        on_pixels = any(c.enabled and c.acts_on_pixels for c in self.corrections.values())
        acts_early = on_pixels or settings.target_modules or settings.router_module
        self.route_point = None if acts_early else self.describer.point

    def under(self, settings: Settings) -> Engine:
        return Engine(self.task, self.targets, settings)

    def calibrated(self, calibration: Calibration) -> Calibrated:
        """Each correction with its source, less any that an old calibration did not measure."""
        return {c: calibration.sources[name] for name, c in self.corrections.items() if name in calibration.sources}

    def active(self, calibration: Calibration) -> list[Correction]:
        return [correction for correction in self.calibrated(calibration) if correction.enabled]

    def router(self, calibration: Calibration) -> Router:
        kind = ROUTERS[self.settings.router]
        return kind(calibration.space if kind.subsamples else SourceSpace.around(calibration.centre), self.settings)

    def own_calibration(self) -> Calibration | None:
        """What the model itself knows of its source, if that is enough for these settings."""
        descriptor = self.whole.source_descriptor() if self.subsampled is self.whole else None
        if descriptor is None or not self.targets.statistics or ROUTERS[self.settings.router].needs_spread:
            return None
        with torch.no_grad():
            sources = {name: own for name, c in self.corrections.items() if (own := c.source_from_model())}
        return Calibration(0, SourceSpace.around(descriptor), descriptor, sources)
