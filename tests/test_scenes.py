"""A scene is no domain, and its frames are one sample."""

import pytest
import torch
from tiny import base, clean, processor

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper
from hf_swiftta.routing import scenes

SIZE = (128, 128)
KINDS = ["vit", "segformer", "resnet"]


def wrapped(kind, images):
    model = SwiTTAWrapper(base(kind, side=128), image_processor=processor(kind, 128))
    model.calibrate(images)
    return model


def grainy(count, seed):
    return clean(count, seed, SIZE) + 0.2 * torch.randn(count, 3, *SIZE)


def camera(frames, seed):
    """One view, in which a bright thing stands somewhere else in every frame."""
    video, generator = clean(1, 77, SIZE).repeat(frames, 1, 1, 1), torch.Generator().manual_seed(seed)
    for frame in video:
        top, left = torch.randint(100, (2,), generator=generator)
        frame[:, top : top + 24, left : left + 24] += 0.5 * torch.rand(3, 1, 1, generator=generator) + 0.2
    return video + 0.01 * torch.randn_like(video)


def junk(kind, frames):
    video = grainy(1, 50).repeat(frames, 1, 1, 1)
    if kind == "clock":
        video[..., :6, :24] = torch.randint(2, (frames, 1, 6, 24))
    elif kind == "bars":
        bars = torch.cartesian_prod(*[torch.tensor([1.0, -1])] * 3).T.repeat_interleave(16, 1)
        video = bars[:, None] + 0.01 * torch.randn_like(video)
    elif kind in ("half grey", "half smeared"):
        video = grainy(frames, 51)
        for frame, row in zip(video, torch.randint(20, 90, (frames,)), strict=True):
            frame[:, row + 1 :] = frame[:, row : row + 1] * (kind == "half smeared")
    else:
        video = 0.3 * torch.randn_like(video)
    return video


def test_an_outline_ignores_light_and_noise_and_tells_scenes_apart():
    x = clean(30, 0, SIZE)
    alike = scenes.survey(x)[0] @ scenes.survey(0.05 * (x + 0.3 * torch.randn_like(x)) - 1)[0].T
    assert alike.diagonal().min() > scenes.UNCHANGED and alike.fill_diagonal_(0).max() < scenes.ALIKE
    assert scenes.count(scenes.survey(x[:5].repeat(6, 1, 1, 1))[0]) == 5


@pytest.mark.parametrize("grain", [1, 2])
@pytest.mark.parametrize("strength", [0.02, 0.5])
def test_static_is_told_from_a_noisy_scene(grain, strength):
    def field(side):
        return torch.nn.functional.interpolate(torch.randn(20, 3, side, side), (224, 224), mode="bilinear")

    pictures, static = field(6), field(224 // grain)
    assert scenes.survey(strength * static)[1].max() < scenes.STATIC
    assert scenes.survey(strength * (0.3 * pictures + static))[1].min() > scenes.STATIC


def test_a_letterbox_is_not_a_frame_cut_short():
    x = clean(2, 0, SIZE)
    x[:, :, -40:], x[0, :, :40] = -1, -1
    assert scenes.cut_short(x).tolist() == [False, True]


def test_where_clean_images_are_a_fine_texture_noise_is_no_reason_to_stand_aside():
    model = wrapped("resnet", 0.3 * torch.randn(100, 3, *SIZE))
    assert not model(0.3 * torch.randn(8, 3, *SIZE)).novel.all()


@pytest.mark.parametrize("kind", KINDS)
def test_broken_feeds_found_nothing_and_teach_at_most_their_first_frame(kind):
    model = wrapped(kind, clean(100, 0, SIZE))
    model(grainy(24, 1))
    for feed in ("clock", "bars", "half grey", "half smeared", "noise"):
        before = model.experts
        for batch in junk(feed, 48).split(16):
            model(batch)
        taught = sum(expert.images for expert in model.experts) - sum(expert.images for expert in before)
        assert len(model.experts) == len(before) > 0 and taught <= (feed in ("clock", "bars")), feed


@pytest.mark.filterwarnings("ignore:Calibrating on only")
@pytest.mark.parametrize("kind", KINDS)
def test_a_fixed_camera_founds_no_expert_by_day_and_one_at_night(kind):
    model, later = wrapped(kind, clean(1, 77, SIZE) + 0.01 * torch.randn(24, 3, *SIZE)), camera(64, 1)
    assert not model(later).expert_ids.any() and not model.experts
    assert model(0.07 * (later + 1) - 1 + 0.003 * torch.randn_like(later)).expert_ids[16:].all()
    assert len(model.experts) == 1


@pytest.mark.filterwarnings("ignore:Calibrating on only")
@pytest.mark.parametrize(("views", "protect", "stands"), [(1, 0.9, True), (1, 1.0, False), (100, 0.9, False)])
def test_cfa_leaves_an_unsure_event_alone_on_the_camera_that_calibrated(views, protect, stands, tmp_path):
    net, logits = base("plain"), torch.zeros(10)
    model = SwiTTAWrapper(net, SwiTTAConfig(cfa="window", cfa_protect=protect))
    model.calibrate(clean(views, 77, SIZE) + 0.01 * torch.randn(100, 3, *SIZE))
    model.save_pretrained(tmp_path)
    model = SwiTTAWrapper.from_pretrained(tmp_path, base_model=net)
    net.register_forward_hook(lambda _, __, own: logits.expand_as(own).clone())
    view = clean(views, 77, SIZE)[:1]
    logits[3] = 3
    model(view.expand(8, -1, -1, -1))
    logits[3], logits[5] = 1.0, 1.2
    event = model(view)
    assert not event.novel and int(event.logits.argmax()) == (5 if stands else 3)


@pytest.mark.parametrize("size", [(4, 4), (7, 13), (2, 50)])
def test_pooling_is_adaptive_average_pooling_at_any_size(size):
    maps = torch.randn(2, 3, *size)
    torch.testing.assert_close(scenes.pooled(maps, 4), torch.nn.functional.adaptive_avg_pool2d(maps, 4))
