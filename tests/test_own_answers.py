"""With adaptation disabled, a model gets the very pixels that its own library would give it."""

import itertools
import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper
from hf_swiftta.media.processors import from_timm, preprocess, resized

# Their margins for a crop are even, odd with an even half, and odd with an odd half.
PHOTOS = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    for shape in ((50, 50), (48, 64), (64, 43), (36, 71), (75, 36), (97, 50), (11, 17), (20, 190))
]


@pytest.fixture
def timm():
    return pytest.importorskip("timm", reason="timm is not installed")


@pytest.mark.parametrize(
    "family", ["ViT", "Bit", "ConvNext", "DeiT", "Detr", "DPT", "EfficientNet", "Levit", "MobileViT", "Perceiver"]
)
def test_transformers_pixels(family):
    kind = getattr(transformers, f"{family}ImageProcessorPil")
    if getattr(kind, "is_dummy", False):
        pytest.skip("this processor needs torchvision")
    processor = kind(size=40, crop_size=32)
    for photo in PHOTOS:
        assert torch.equal(preprocess(processor, photo), processor(photo, return_tensors="pt")["pixel_values"][0])


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"])
def test_timms_pixels(timm, crop_mode, interpolation):
    for size, crop_pct in itertools.product([(3, 32, 32), (3, 24, 41), (1, 31, 31)], [0.875, 0.95, 1.0, 1.15]):
        config = {"input_size": size, "crop_pct": crop_pct, "crop_mode": crop_mode, "interpolation": interpolation}
        config |= {"mean": (0.485, 0.5, 0.406)[: size[0]], "std": (0.229, 0.5, 0.225)[: size[0]]}
        ours, theirs = from_timm(config), timm.data.create_transform(**config)
        for photo in PHOTOS:
            assert torch.equal(preprocess(ours, photo, size[0]), theirs(photo.convert("RGB" if size[0] == 3 else "L")))


@pytest.mark.parametrize("crop_mode", ["center", "border"])
def test_a_deep_image_is_cropped_as_its_8_bit_twin_and_a_set_size_is_not(crop_mode):
    processor = from_timm({"input_size": (3, 24, 41), "crop_mode": crop_mode, "interpolation": "bilinear"})
    for photo in PHOTOS:
        deep = np.asarray(photo) * np.float32(0.9999 / 255)
        torch.testing.assert_close(preprocess(processor, deep), preprocess(processor, photo), atol=0.03, rtol=0)
        assert preprocess(resized(processor, 20, 30), photo).shape == (3, 20, 30)


@pytest.mark.parametrize(
    ("form", "crop_mode"),
    [("bare", "center"), ("wrapped", "squash"), ("given", "border"), ("set", "squash"), ("folder", "border")],
)
def test_a_timm_model_gives_timms_answer_and_so_does_its_bank(timm, form, crop_mode, tmp_path):
    stated = {"input_size": (3, 32, 32), "crop_pct": 0.875, "crop_mode": crop_mode}
    net = timm.create_model("test_resnet", num_classes=5, pretrained_cfg_overlay=stated).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    with torch.no_grad():
        expected = net(torch.stack([transform(photo) for photo in PHOTOS])).softmax(1).max(1)
    config = {"architecture": "test_resnet", "num_classes": 5, "pretrained_cfg": net.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(net.state_dict(), tmp_path / "model.safetensors")
    given = transformers.TimmWrapperImageProcessor(net.pretrained_cfg)
    if form == "folder":
        model = SwiTTAWrapper.from_pretrained(tmp_path, router="single")
    else:
        net = transformers.AutoModelForImageClassification.from_pretrained(tmp_path) if form == "wrapped" else net
        model = SwiTTAWrapper(net, SwiTTAConfig(router="single"), image_processor=given if form == "given" else None)
    if form == "set":
        model.image_processor = given
    model.save_pretrained(tmp_path / "bank")
    for each in (model, SwiTTAWrapper.from_pretrained(tmp_path / "bank", base_model=None if form == "folder" else net)):
        with each.disabled():
            results = each.predict(PHOTOS)
        assert [result.label_id for result in results] == expected.indices.tolist()
        assert [result.score for result in results] == pytest.approx(expected.values.tolist(), abs=1e-7)
        assert all(torch.equal(preprocess(each.image_processor, photo), transform(photo)) for photo in PHOTOS)


def test_a_timm_model_that_was_built_for_other_images_gets_no_processor(timm):
    net = timm.create_model("test_resnet", num_classes=5, in_chans=5)
    net.pretrained_cfg["input_size"] = (3, 32, 32)
    assert SwiTTAWrapper(net).image_processor is None
