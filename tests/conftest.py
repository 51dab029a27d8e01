from unittest import mock

import pytest
import torch
from tiny import calibrated, noisy, tinted

from hf_swiftta import SwiTTAWrapper

torch.set_num_threads(1)  # tiny models gain nothing from more, and subprocesses must have as many


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _calibrated_afresh_if_patched(request):
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setattr("tiny.CALIBRATIONS", {})


@pytest.fixture
def as_if_even():
    """A random tiny model gives nearly one answer, for which late corrections would hold back."""
    with mock.patch("hf_swiftta.corrections.class_shares.evenness", return_value=1.0):
        yield


@pytest.fixture
def vit() -> SwiTTAWrapper:
    return calibrated("vit")


@pytest.fixture
def learnt() -> SwiTTAWrapper:
    """A ViT with two experts that have stepped, and two contexts."""
    model = calibrated("vit")
    for seed in range(3):
        model(noisy(9, seed), stream="a")
        model(tinted(9, seed), stream="b")
    assert [expert.steps > 0 for expert in model.experts] == [True, True]
    return model
