import pytest
import torch
from tiny import calibrated, noisy, tinted

from hf_swiftta import SwiTTAWrapper

torch.set_num_threads(1)  # tiny models gain nothing from more, and subprocesses must have as many


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_witness(monkeypatch):
    """Leaves the gap's guard alone on duty. A random tiny model soon gives one answer, and would be withdrawn."""
    monkeypatch.setattr("hf_swiftta.experts.standing.fault_in", lambda *_: None)


@pytest.fixture
def vit() -> SwiTTAWrapper:
    return calibrated("vit")


@pytest.fixture
def learnt() -> SwiTTAWrapper:
    """A ViT with two experts that have stepped, pending gradients and two contexts."""
    model = calibrated("vit")
    for seed in range(3):
        model(noisy(9, seed), stream="a")
        model(tinted(9, seed), stream="b")
    assert [expert.steps > 0 for expert in model.experts] == [True, True]
    return model
