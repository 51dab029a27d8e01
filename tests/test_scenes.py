"""A scene is no domain, its frames are one sample, and a frame that shows nothing is none."""

import io

import pytest
import torch
from experts import expert, same_tensors
from PIL import Image
from tiny import base, clean, noisy, pictures, processor

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper, frames

SIZE = (128, 128)
KINDS = ["vit", "segformer", "resnet"]


def wrapped(kind, images):
    model = SwiTTAWrapper(base(kind, side=128), image_processor=processor(kind, 128))
    model.calibrate(images)
    return model


def grainy(count, seed):
    return clean(count, seed, SIZE) + 0.2 * torch.randn(count, 3, *SIZE)


def camera(count, seed):
    """One view, in which a bright thing stands somewhere else in every frame."""
    video, generator = clean(1, 77, SIZE).repeat(count, 1, 1, 1), torch.Generator().manual_seed(seed)
    for frame in video:
        top, left = torch.randint(100, (2,), generator=generator)
        frame[:, top : top + 24, left : left + 24] += 0.5 * torch.rand(3, 1, 1, generator=generator) + 0.2
    return video + 0.01 * torch.randn_like(video)


def junk(kind, count):
    video = grainy(1, 50).repeat(count, 1, 1, 1)
    if kind == "clock":
        video[..., :6, :24] = torch.randint(2, (count, 1, 6, 24))
    elif kind == "bars":
        bars = torch.cartesian_prod(*[torch.tensor([1.0, -1])] * 3).T.repeat_interleave(16, 1)
        video = bars[:, None] + 0.01 * torch.randn_like(video)
    else:
        video = 0.3 * torch.randn_like(video)
    return video


def at_night(pixels):
    """As a sensor sees them with 0.4% of the light."""
    light = torch.poisson(16 * ((pixels.clamp(-1, 1) + 1) / 2) ** 2.2) / 4000 + 2e-4 * torch.randn_like(pixels)
    return pictures(2 * light.clamp(0, 1) ** (1 / 2.2) - 1)


def compressed(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def test_a_thumbnail_ignores_light_and_noise_and_tells_scenes_apart():
    x = clean(30, 0, SIZE)
    alike = frames.thumbnails(x)[0] @ frames.thumbnails(0.05 * (x + 0.3 * torch.randn_like(x)) - 1)[0].T
    assert alike.diagonal().min() > frames.UNCHANGED and alike.fill_diagonal_(0).max() < frames.SAME_SCENE


@pytest.mark.parametrize("grain", [1, 2])
@pytest.mark.parametrize("strength", [0.02, 0.5])
def test_static_is_told_from_a_noisy_scene(grain, strength):
    def field(side):
        return torch.nn.functional.interpolate(torch.randn(20, 3, side, side), (224, 224), mode="bilinear")

    scenes, static = field(6), field(224 // grain)
    assert frames.inspected(strength * static, pictures=True)[1].all()
    assert not frames.inspected(strength * (0.3 * scenes + static), pictures=True)[1].any()


def test_a_camera_with_a_privacy_mask_adapts():
    def masked(pixels):
        return pixels.index_fill(2, torch.arange(22, 32), -1)

    model = SwiTTAWrapper(base(), image_processor=processor())
    model.calibrate(masked(clean(100)))
    for seed in range(4):
        served = model(masked(noisy(16, seed))).expert_ids
    assert served.all() and len(model.experts) == 1 and model.experts[0].images >= 16


@pytest.mark.parametrize(("side", "quality"), [(128, None), (128, 75), (256, 75), (64, None)])
def test_a_capped_lens_shows_nothing_though_compressed_or_upscaled_and_a_night_scene_does(side, quality):
    def empty(pixels):
        images = [compressed(image, quality) if quality else image for image in at_night(pixels)]
        return frames.inspected(processor(side=128)(images, return_tensors="pt").pixel_values, pictures=True)[1]

    assert empty(torch.full((40, 3, side, side), -1.0)).float().mean() >= 0.95
    assert not empty(clean(10, 0, (side, side))).any()


def test_the_noise_of_a_capped_lens_does_not_change_the_night_expert():
    model = wrapped("resnet", clean(100, 0, SIZE))
    night = model.predict(at_night(clean(64, 1, SIZE)))[-1].expert_id
    for side, quality in ((128, None), (128, 75), (128, 50), (32, None)):
        before, noise = expert(model, night), at_night(torch.full((32, 3, side, side), -1.0))
        model.predict([compressed(image, quality) if quality else image for image in noise])
        assert same_tensors(expert(model, night), before), (side, quality)
    assert {result.expert_id for result in model.predict(at_night(clean(8, 2, SIZE)))} == {night}


def test_where_clean_images_are_a_fine_texture_noise_is_no_reason_to_stand_aside():
    model = wrapped("resnet", 0.3 * torch.randn(100, 3, *SIZE))
    assert not model(0.3 * torch.randn(8, 3, *SIZE)).novel.all()


def test_broken_feeds_create_nothing_and_at_most_their_first_frame_is_learnt_from():
    model = wrapped("vit", clean(100, 0, SIZE))
    model(grainy(24, 1))
    for feed in ("clock", "bars", "noise"):
        before = model.experts
        for batch in junk(feed, 32).split(16):
            model(batch)
        learnt = sum(own.images for own in model.experts) - sum(own.images for own in before)
        assert len(model.experts) == len(before) > 0 and learnt <= (feed in ("clock", "bars")), feed


@pytest.mark.filterwarnings("ignore:Calibrating on only")
@pytest.mark.parametrize("kind", KINDS)
def test_a_fixed_camera_creates_no_expert_by_day_and_one_at_night(kind):
    model, later = wrapped(kind, clean(1, 77, SIZE) + 0.01 * torch.randn(24, 3, *SIZE)), camera(64, 1)
    assert not model(later).expert_ids.any() and not model.experts
    for batch in (0.07 * (later + 1) - 1 + 0.003 * torch.randn_like(later)).split(16):
        served = model(batch).expert_ids
    assert served.all() and len(model.experts) == 1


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
    torch.testing.assert_close(frames.pooled(maps, 4), torch.nn.functional.adaptive_avg_pool2d(maps, 4))
