"""Detectors: their outputs, padding, the image filter, banks and the check for harm."""

import copy
import functools
import itertools
import math

import numpy as np
import pytest
import torch
import transformers
from experts import expert, plant
from PIL import Image
from tiny import DETECTORS, detector, detector_processor, pictures, snapshot
from torch import nn

from benchmark.studies.miniatures import as_if_trained, images, miniature
from hf_swiftta import Detection, SwiTTAConfig, SwiTTAWrapper
from hf_swiftta.corrections.exposure import Levels, sample
from hf_swiftta.corrections.image_filter import MOST_GAIN, SIDE, filtered
from hf_swiftta.corrections.spectrum import STRENGTH
from hf_swiftta.dct import PatchDCT, dct_matrix, spectrum
from hf_swiftta.method.health import fault_in
from hf_swiftta.models.names import architectures
from hf_swiftta.padding import checked_mask, mirrored

NO_LIMITS = torch.tensor([[-math.inf] * 3, [math.inf] * 3])


@functools.cache
def _learnt(kind, batches):
    if batches:
        (model := learnt(kind, batches - 1))(shifted(8, batches))
        return model
    model = SwiTTAWrapper(detector(kind), image_processor=detector_processor(kind))
    model.calibrate(images(64, 64, 0))
    return model


def learnt(kind="detr", batches=3):
    model = copy.copy(_learnt(kind, batches))
    model._server = model._server.fork()
    return model


def shifted(count, seed):
    return images(count, 64, seed, shifted=True)


def offset_of(model):
    return expert(model).state["image_filter"]["log_gain"]


def gains_for(offset):
    return (STRENGTH * (offset[0, 0, 0] - offset) / 2).exp().clamp(max=MOST_GAIN)


def padded(pixels, height, width, fill=0.0, corner=0):
    canvas, mask = torch.full((len(pixels), 3, height, width), fill), torch.zeros(len(pixels), height, width).long()
    down, across = (slice(corner, corner + side) for side in pixels.shape[2:])
    canvas[..., down, across], mask[..., down, across] = pixels, 1
    return {"pixel_values": canvas, "pixel_mask": mask}


@pytest.mark.parametrize("kind", DETECTORS)
def test_predict_the_hosts_post_processing_and_the_pipeline_agree(kind):
    model = learnt(kind)
    model.mode, (image,) = "frozen", pictures(shifted(1, 9)[..., :48])
    out = model(**model.image_processor(image, return_tensors="pt"))
    (host,) = model.image_processor.post_process_object_detection(out, 0.0, [(64, 48)])
    order = host["scores"].argsort(descending=True, stable=True)[:5]
    threshold = float(host["scores"].sort(descending=True).values[4:6].mean())
    (found,) = model.predict(image, threshold=threshold)
    assert isinstance(found, Detection) and model.task == "object-detection" and model.swiftta_config.cfa == "off"
    assert (found.expert_id, found.novel) == (int(out.expert_ids), bool(out.novel))
    inside = torch.minimum(host["boxes"][order].clamp_min(0), torch.tensor([48, 64, 48, 64]))
    np.testing.assert_allclose(found.boxes, inside, atol=1e-3)
    np.testing.assert_allclose(found.scores, host["scores"][order], atol=1e-6)
    assert found.label_ids.tolist() == host["labels"][order].tolist()
    piped = transformers.pipeline("object-detection", model=model, image_processor=model.image_processor)
    listed = sorted(piped(image, threshold=threshold), key=lambda entry: -entry["score"])
    assert tuple(entry["label"] for entry in listed) == found.labels
    (streamed,) = model.predict_stream([image], threshold=threshold)
    assert np.array_equal(streamed.boxes, found.boxes)
    assert model.predict(image, threshold=1)[0].boxes.shape == (0, 4)


@pytest.mark.parametrize("kind", DETECTORS)
def test_clean_padded_images_get_the_hosts_own_answer(kind):
    model, inputs = learnt(kind), padded(images(2, 64, 0), 96, 128)
    out = model(**inputs)
    with torch.no_grad():
        host = model.model(**(inputs if kind != "yolos" else {"pixel_values": inputs["pixel_values"]}))
    assert out.expert_ids.tolist() == [0, 0]
    assert torch.equal(out.logits, host.logits) and torch.equal(out.pred_boxes, host.pred_boxes)


@pytest.mark.parametrize("kind", ["detr", "yolos"])
def test_a_padded_batch_is_learnt_from_as_its_images_are_alone(kind):
    stream = torch.cat([shifted(3, 5), 0.1 * images(15, 64, 6) - 0.85, images(2, 64, 7)])
    alone, together = learnt(kind), learnt(kind)
    for image in stream:
        alone(image[None])
    for batch, fill, corner in zip(stream.split(5), (0.0, 1.0, -1.0, 0.3), (0, 0, 8, 16), strict=True):
        together(**padded(batch, 80, 112, fill, corner))
    assert len(alone.experts) == 2 and all(own.images for own in alone.experts)
    assert snapshot(together) == snapshot(alone)


def test_a_model_that_takes_only_some_sizes_learns_nothing_of_the_padding_either():
    first, second = learnt("rt_detr", 0), learnt("rt_detr", 0)
    for model, fill in ((first, 0.0), (second, 1.0)):
        for batch in shifted(20, 5).split(16):
            model(**padded(batch[..., :50, :58], 64, 64, fill))
    assert snapshot(first) == snapshot(second) and first.experts[0].images


def test_a_model_whose_patches_must_fill_windows_takes_padded_batches():
    if "RfDetrForObjectDetection" not in architectures():
        pytest.skip("this transformers has no RF-DETR")
    model = SwiTTAWrapper(as_if_trained(*miniature("RfDetrForObjectDetection")))
    with pytest.warns(UserWarning, match="only 8 images"):
        model.calibrate(padded(images(8, 64, 0)[..., :40, :56], 64, 64))
    assert model.is_calibrated


def test_a_sliver_is_served():
    model = learnt()
    for height, width in ((1, 128), (3, 128), (100, 9)):
        assert model(images(1, 128, 0)[..., :height, :width]).pred_boxes.isfinite().all()


def test_padding_stays_out_of_a_calibration():
    first, second = learnt(batches=0), learnt(batches=0)
    second.calibrate(padded(images(64, 64, 0), 70, 90, 0.7))
    assert snapshot(first) == snapshot(second)
    second.calibrate([tuple(padded(images(64, 64, 0), 70, 90, 0.7).values())])
    assert snapshot(first) == snapshot(second)
    first.calibrate(pictures(images(64, 64, 0)))
    second.image_processor = detector_processor(pad_size={"height": 160, "width": 160})
    second.calibrate(pictures(images(64, 64, 0)))
    second.image_processor = first.image_processor
    assert snapshot(first) == snapshot(second)


def test_an_expert_reads_no_padding_and_writes_to_none():
    model, seen = learnt(), []
    model.mode, pixels = "frozen", shifted(2, 5)
    hook = model.model.register_forward_pre_hook(lambda _, __, given: seen.append(given), with_kwargs=True)
    with hook:
        assert model(pixels).expert_ids.all() and model(**padded(pixels, 80, 96, 0.9)).expert_ids.all()
    assert not torch.allclose(seen[0]["pixel_values"], pixels, atol=0.01)
    torch.testing.assert_close(seen[1], padded(seen[0]["pixel_values"], 80, 96, 0.9))


class Spot(nn.Module):
    """It finds the one bright patch, as shares of all that it is shown."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1, 1))

    def forward(self, pixels):
        bright, boxes = pixels.mean(1) >= 0.9 * pixels.mean(1).amax((1, 2), keepdim=True), []
        for seen in bright:
            places, size = seen.nonzero().flip(1), torch.tensor(seen.shape[::-1])
            low, high = places.amin(0) / size, (places.amax(0) + 1) / size
            boxes.append(torch.cat([(low + high) / 2, high - low])[None])
        return {"pred_logits": self.gain * pixels.amax((1, 2, 3)).view(-1, 1, 1), "pred_boxes": torch.stack(boxes)}


def test_boxes_are_in_the_inputs_pixels_under_a_processor_that_pads():
    processor = detector_processor(pad_size={"height": 128, "width": 128})
    with pytest.raises(ValueError, match="multi_label=True"):
        SwiTTAWrapper(Spot())
    model = SwiTTAWrapper(Spot(), SwiTTAConfig(multi_label=True), image_processor=processor, mode="disabled")
    image = Image.new("RGB", (960, 640))
    image.paste("white", (200, 100, 500, 400))
    (found,) = model.predict(image)
    np.testing.assert_allclose(found.boxes, [[200, 100, 500, 400]], atol=11)
    drawn = np.asarray(found.draw(image))
    left, top = found.boxes[0, :2].astype(int)
    assert len(set(drawn[top + 100, left + 1].tolist())) > 1 and not drawn[600].any()
    assert image.getpixel((int(left) + 1, int(top) + 100)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(1, 32, 32), "shape"),
        (torch.zeros(1, 64, 64), "one rectangle"),
        (torch.eye(64)[None], "one rectangle"),
        (torch.full((1, 64, 64), 255), "one rectangle"),
        ([[1]], "torch.Tensor"),
    ],
)
def test_a_bad_mask_is_refused_and_changes_nothing(mask, message):
    model = learnt()
    with pytest.raises((ValueError, TypeError), match=message):
        model(shifted(1, 5), mask)
    assert snapshot(model) == snapshot(learnt())


def test_other_bad_input_is_refused():
    model = learnt()
    for threshold in (-0.1, 50, math.nan, "0.5", True):
        with pytest.raises(ValueError, match="threshold"):
            model.predict_stream([], threshold=threshold)
    with pytest.raises(ValueError, match="cfa='filter' does not fit"):
        SwiTTAWrapper(model.model, SwiTTAConfig(cfa="filter"))
    with pytest.raises(ValueError, match="has no calibration"):
        SwiTTAWrapper(model.model, SwiTTAConfig.paper())(shifted(1, 0))
    with pytest.warns(UserWarning, match="learning_rate does nothing"):
        SwiTTAWrapper(learnt("yolos").model, SwiTTAConfig(learning_rate=0.1))
    overflowing = model.model.bbox_predictor.register_forward_hook(lambda *given: given[2] * math.nan)
    with overflowing, pytest.raises(ValueError, match="NaN or infinite"):
        model(images(1, 64, 0))
    classifier = SwiTTAWrapper(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)))
    with pytest.raises(TypeError, match="pixel_mask is for a detector"):
        classifier(shifted(1, 0), torch.ones(1, 64, 64))


def test_a_mask_is_taken_if_and_only_if_it_is_one_rectangle():
    spans = [slice(start, stop) for start, stop in itertools.combinations(range(4), 2)]
    rectangles = {
        tuple(np.isin(np.arange(9), np.arange(9).reshape(3, 3)[place])) for place in itertools.product(spans, spans)
    }
    for cells in itertools.product((False, True), repeat=9):
        try:
            checked_mask(torch.tensor(cells).view(1, 3, 3), torch.zeros(1, 1, 3, 3))
        except ValueError:
            assert cells not in rectangles
        else:
            assert cells in rectangles


def test_mirroring_is_numpys():
    pixels = torch.randn(1, 2, 3, 4)
    assert np.array_equal(mirrored(pixels, 11, 5), np.pad(pixels, [(0, 0), (0, 0), (0, 8), (0, 1)], "symmetric"))


@pytest.mark.parametrize("seed", range(3))
def test_the_filter_is_a_convolution_with_the_stated_gains(seed):
    generator = torch.Generator().manual_seed(seed)
    offset, pixels = 3 * torch.randn(3, SIDE, SIDE, generator=generator), torch.randn(1, 3, 17 + seed, 41)
    gains = np.pad(
        np.exp((offset[0, 0, 0] - offset).numpy() * STRENGTH / 2).clip(max=MOST_GAIN), [(0, 0), (0, 1), (0, 1)], "edge"
    )
    around = np.abs(np.arange(-SIDE, SIDE + 1))
    even = np.pad(gains, [(0, 0), (0, SIDE - 1), (0, SIDE - 1)], "reflect")
    kernel = np.fft.ifft2(even).real[:, around][:, :, around]
    kernel[:, [0, -1]] /= 2
    kernel[:, :, [0, -1]] /= 2
    planes = torch.einsum("dc,nchw->ndhw", dct_matrix(pixels, 3), pixels)
    wide = nn.functional.pad(planes, [SIDE] * 4, "replicate")
    expected = torch.einsum(
        "dc,ndhw->nchw",
        dct_matrix(pixels, 3),
        nn.functional.conv2d(wide, torch.tensor(kernel).float()[:, None], groups=3),
    )
    expected += (pixels - expected).mean((2, 3), keepdim=True)
    torch.testing.assert_close(filtered(gains_for(offset), NO_LIMITS, pixels), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(filtered(torch.ones_like(offset), NO_LIMITS, pixels), pixels, atol=1e-5, rtol=0)


def test_the_filter_takes_a_blurred_spectrum_part_of_the_way_back():
    def measured(pixels):
        return spectrum(PatchDCT(3, SIDE, SIDE)(pixels)).view(-1, 3, SIDE, SIDE)

    sharp = torch.randn(4, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    blurred = sharp.lerp(nn.functional.avg_pool2d(sharp, 3, 1, 1), 0.6)
    clean = measured(sharp).mean(0)
    offset = measured(blurred).mean(0) - clean
    left = measured(filtered(gains_for(offset), NO_LIMITS, blurred)).mean(0) - clean
    offset, left = (own - own[0, 0, 0] for own in (offset, left))
    assert float(left.mean() / offset.mean()) == pytest.approx(1 - STRENGTH, abs=0.05)


def test_banks_resume_merge_and_export(tmp_path):
    model, probe = learnt(), padded(shifted(2, 7), 80, 96)
    model.save_pretrained(tmp_path)
    assert "pipeline_tag: object-detection" in (tmp_path / "README.md").read_text()
    other = SwiTTAWrapper.from_pretrained(tmp_path, base_model=model.model)
    assert torch.equal(other(**probe).pred_boxes, model(**probe).pred_boxes) and snapshot(other) == snapshot(model)

    model(shifted(4, 8))
    other(shifted(4, 9))
    ours, theirs = offset_of(model), offset_of(other)
    assert model.merge(other) == {1: 1}
    torch.testing.assert_close(offset_of(model), (ours + theirs) / 2)

    with pytest.warns(UserWarning, match="filters each image"):
        exported = model.export_expert(1)
    with model.frozen():
        served = model(**probe)
    for out in (exported(**probe), exported(*probe.values())):
        torch.testing.assert_close((out.logits, out.pred_boxes), (served.logits, served.pred_boxes), atol=1e-4, rtol=0)
    assert model.stats()["default"]["experts"][0]["id"] == 1


def test_the_check_for_harm_minds_blindness_but_neither_the_order_of_queries_nor_one_class():
    task, generator = learnt()._server.engine.task, torch.Generator().manual_seed(0)
    seeing = torch.randn(16, 6, 12, generator=generator)
    seeing[:, 2, 0] += 9  # a car in every frame
    blind = seeing + 20 * torch.eye(6)[5, :, None]

    def fault(own, base):
        return fault_in(torch.stack([task.digest(own), task.digest(base)], dim=1), None)

    assert fault(seeing.flip(2), seeing) is None and fault(blind, blind) is None
    assert fault(blind, seeing) == "collapsed"
    assert fault(seeing.flip(0), seeing + 4 * torch.randn(16, 6, 1, generator=generator)) == "unrelated"


def test_an_expert_that_overflows_on_a_padded_batch_is_withdrawn():
    model = learnt()
    plant(model, "image_filter", log_gain=torch.full((3, SIDE**2), math.nan))
    out = model(**padded(shifted(2, 5), 80, 80))
    assert out.novel.all() and out.pred_boxes.isfinite().all() and model.experts[0].withdrawn


def test_tracing_an_exported_expert_leaves_the_filter_as_it_was():
    model, pixels = learnt(), shifted(1, 5)
    own = functools.partial(filtered, offset_of(model).exp().view(3, SIDE, SIDE), NO_LIMITS)
    traced, pixels = nn.Identity(), pixels[..., :23, :57]  # a size whose constants are yet to be made
    traced.register_forward_hook(lambda _, __, given: own(given))
    exported = torch.export.export(traced, (pixels,)).module()
    torch.testing.assert_close(exported(pixels), own(pixels))


def test_a_name_for_no_object_changes_nothing():
    model, base, image = learnt(), detector(), pictures(images(1, 64, 0))
    base.config.id2label = {**base.config.id2label, 5: "no object"}
    named = SwiTTAWrapper(base, image_processor=model.image_processor, mode="disabled")
    (ours,), (theirs,) = (each.predict(image, threshold=0) for each in (model, named))
    assert ours.labels == theirs.labels and np.allclose(ours.scores, theirs.scores)


def test_a_classifier_that_also_gives_a_box_stays_a_classifier():
    class Locator(nn.Linear):
        def forward(self, pixels):
            answer = super().forward(pixels.mean((2, 3)))
            return {"logits": answer[:, 4:], "pred_boxes": answer[:, :4]}

    assert SwiTTAWrapper(Locator(3, 9)).task == "image-classification"


def test_a_deep_image_under_a_processor_with_a_largest_size():
    model, grey = learnt(), pictures(images(1, 128, 0)[..., :90])[0].convert("L")
    model.mode, model.image_processor = "frozen", detector_processor(size={"max_height": 64, "max_width": 64})
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257 + 3)
    (usual,), (found,) = (model.predict(image, threshold=0) for image in (grey, deep))
    np.testing.assert_allclose(found.scores, usual.scores, atol=0.01)
    assert found.draw(deep) == found.draw(grey)


def test_a_detectors_dark_frames_are_corrected_whatever_their_range_and_its_foggy_ones_are_not():
    view = 0.4 + 0.2 * torch.rand(8, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    exposure = Levels.fit(sample(view), torch.tensor([[0.0] * 3, [1.0] * 3]), bears_fog=True)
    car = view[0].clone()
    car[:, 20:40, 20:40] = 1
    frames = torch.stack([view[0], 0.15 * car, 0.45 * view[0] + 0.4, 0.1 * view[0] + 0.6])
    assert exposure.strength(frames).tolist() == [0, 1, 0, 1]
