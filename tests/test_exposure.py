"""The correction of dark and faint frames."""

import numpy as np
import pytest
import scipy.fft
import torch
from tiny import base, calibrated, clean, logits_of

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.corrections.denoiser import THRESHOLD, denoise
from hf_swiftta.corrections.exposure import Levels, sample

ENDS = torch.tensor([[-2.1, -2.0, -1.8], [2.2, 2.4, 2.6]])


def photos(count, seed=0, size=(64, 64)):
    """From 0 to 1, with more light than colour."""
    x = clean(count, seed, size)
    return (0.45 + 0.9 * x[:, :1] + 0.2 * x).clamp(0, 1)


def normalised(x):
    return ENDS[0, :, None, None] + x * (ENDS[1] - ENDS[0])[:, None, None]


def exposed(x, source=None):
    exposure = Levels.fit(sample(normalised(photos(60, 1) if source is None else source)), ENDS)
    pixels = exposure(normalised(x), strength := exposure.strength(normalised(x)))
    return (pixels - ENDS[0, :, None, None]) / (ENDS[1] - ENDS[0])[:, None, None], strength


def night(pixels):
    return 0.08 * (pixels + 1) - 1


@pytest.mark.parametrize("shape", [(3, 16, 24), (1, 13, 9), (3, 5, 30)])
def test_the_denoiser_shrinks_each_blocks_dct_and_averages_the_overlaps(shape):
    frame = torch.rand(shape)
    padded = np.pad(frame.double().numpy(), [(0, 0), *((4, 4 + -side % 8) for side in shape[1:])], mode="edge")
    corners = [(y, x) for y in range(0, padded.shape[1] - 7, 4) for x in range(0, padded.shape[2] - 7, 4)]
    blocks = {(y, x): scipy.fft.dctn(padded[:, y : y + 8, x : x + 8], norm="ortho") for y, x in corners}
    middle = np.isin(np.add.outer(range(8), range(8)), range(5, 9))
    levels = [(block[:, middle] ** 2).mean(1) for (y, x), block in blocks.items() if y % 8 == x % 8 == 4]
    limit, summed = THRESHOLD**2 * np.quantile(levels, 0.25, axis=0)[:, None, None], np.zeros_like(padded)
    for (y, x), block in blocks.items():
        kept = block**4 / (block**4 + limit**2)
        kept[:, 0, 0] = 1
        summed[:, y : y + 8, x : x + 8] += scipy.fft.idctn(kept * block, norm="ortho") / 4
    np.testing.assert_allclose(denoise(frame[None])[0], summed[:, 4 : 4 + shape[1], 4 : 4 + shape[2]], atol=1e-4)


def test_the_denoiser_takes_noise_and_leaves_a_picture():
    picture = photos(1, size=(128, 128))[0]
    noise = 0.05 * torch.randn_like(picture)
    assert (denoise((picture + noise)[None]) - picture).std() < 0.5 * noise.std()
    assert (denoise(picture[None]) - picture).abs().max() < 0.01


@pytest.mark.parametrize(
    "fault",
    [lambda x: 0.07 * x, lambda x: 0.1 * x + 0.7, lambda x: 0.1 * x + torch.tensor([0.55, 0.5, 0.45])[:, None, None]],
    ids=["dark", "hazy", "tinted haze"],
)
def test_a_frame_comes_back(fault):
    x = photos(12)
    back, strength = exposed(fault(x))
    assert (strength == 1).all() and back.min() > -1e-5 and back.max() < 1 + 1e-5
    assert (back - x).abs().mean() < 0.07


def test_an_empty_view_of_a_fixed_camera_is_brightened_and_not_stretched():
    view = 0.4 + 0.1 * (photos(1) - 0.45)
    back, _ = exposed(0.07 * view, source=view + 0.002 * torch.randn(20, 3, 64, 64))
    assert (back - view).abs().max() < 0.02


def test_the_correction_fades_in_and_leaves_clean_frames_bit_for_bit():
    x = photos(40)
    levels = Levels.fit(sample(x), torch.tensor([[0.0] * 3, [1.0] * 3]))
    assert torch.equal(levels(x, levels.strength(x)), x)
    _, strength = exposed(x[:1] * torch.linspace(1, 0.1, 60)[:, None, None, None])
    assert strength[0] == 0 and strength[-1] == 1 and 0 <= strength.diff().min() <= strength.diff().max() < 0.3


@pytest.mark.parametrize("kind", ["vit", "segformer", "resnet"])
def test_every_architecture_is_corrected_from_the_first_frame_even_when_frozen(kind):
    model, off, x = calibrated(kind), calibrated(kind, exposure=False), clean(8, 5)
    model.mode = off.mode = "frozen"
    day = logits_of(model.model, x)
    assert (model(night(x)).frame_logits - day).abs().mean() < 0.7 * (off(night(x)).frame_logits - day).abs().mean()
    assert model(night(x)).novel.all() and torch.equal(off(night(x)).frame_logits, logits_of(model.model, night(x)))


@pytest.mark.parametrize("kind", ["vit", "plain"])
def test_an_export_for_the_night_corrects_its_frames_and_says_that_this_is_not_saved(kind):
    model, x = calibrated(kind), night(clean(2, 9))
    model(night(clean(16, 5))), model(night(clean(8, 6)))
    with model.frozen():
        out = model(x)
    with pytest.warns(UserWarning, match="save_pretrained leaves out.*exposure=False"):
        exported = model.export_expert(int(out.expert_ids[0]))
    torch.testing.assert_close(logits_of(exported, x), out.frame_logits, atol=1e-4, rtol=1e-4)
    if kind != "plain":
        torch.testing.assert_close(exported(pixel_values=x).logits, out.frame_logits, atol=1e-4, rtol=1e-4)


def test_with_no_processor_black_and_white_are_the_extremes_of_the_calibration():
    model, x = SwiTTAWrapper(base()), clean(100)
    model.calibrate(x)
    source = model._server.keeper.state.calibration.sources["exposure"]
    assert torch.equal(source["black"], x.amin((0, 2, 3))) and torch.equal(source["white"], x.amax((0, 2, 3)))
