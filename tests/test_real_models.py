"""Real checkpoints on real images."""

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import SHARED, needs_shared

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.benchmark import acdc, imagenet
from hf_swiftta.benchmark.metrics import class_iou, confusion
from hf_swiftta.images import list_images


@pytest.fixture(scope="module")
def vit_b():
    try:
        return SwiTTAWrapper.from_pretrained("google/vit-base-patch16-224")
    except OSError as error:
        pytest.skip(f"ViT-B cannot be downloaded: {error}")


def test_vit_b_needs_no_calibration(vit_b):
    from skimage import data

    (result,) = vit_b.predict(Image.fromarray(data.chelsea()))
    assert "cat" in result.label and result.expert_id == 0
    assert SwiTTAWrapper(vit_b.model).is_calibrated


def test_a_vit_b_bank_of_16_experts_is_small(vit_b, tmp_path):
    from dataclasses import replace

    from hf_swiftta.experts.bank import Bank
    from hf_swiftta.router import MEMORY, Domains

    model, width = SwiTTAWrapper(vit_b.model, image_processor=vit_b.image_processor), 1536
    domains = Domains(
        tuple(range(17)), (9,) * 17, torch.randn(17, width), torch.randn(MEMORY, width), torch.rand(MEMORY), 17
    )
    bank = Bank(domains, {i: model._engine.learner.new_expert(None) for i in range(1, 17)})
    model._keeper.commit(lambda state: replace(state, bank=bank))
    for resume_state, limit in ((True, 12e6), (False, 4e6)):
        model.save_pretrained(tmp_path, resume_state=resume_state)
        assert 16 * 4 * 27_648 < sum(path.stat().st_size for path in tmp_path.iterdir()) < limit


@needs_shared
def test_vit_b_routes_real_photos_resumes_and_exports(vit_b, tmp_path):
    photos = imagenet.class_folders(SHARED / "data" / "photos" / "stream")
    samples = imagenet.order({"speckle_noise": photos}, 16, continual=True, class_stay=None, seed=3)
    images = list(imagenet.Stream(samples, 5).images())
    model = SwiTTAWrapper(vit_b.model, image_processor=vit_b.image_processor)
    model.save_pretrained(tmp_path)
    model = SwiTTAWrapper.from_pretrained(tmp_path, base_model=vit_b.model, images_per_step=4)
    assert [result.expert_id for result in model.predict(images[:11])][-3:] == [1, 1, 1]
    model.predict(images[11:12])

    model.save_pretrained(tmp_path)
    resumed = SwiTTAWrapper.from_pretrained(tmp_path)
    pixels = model.image_processor(images[12:], return_tensors="pt").pixel_values
    for batch in (pixels[:3], pixels[3:]):
        exported = model.export_expert(1)
        out = model(batch)
        assert torch.equal(out.logits, resumed(batch).logits)
    assert model.experts[0].steps == 2 and out.expert_ids.tolist() == [1]
    torch.testing.assert_close(exported(batch).logits, out.frame_logits, atol=1e-4, rtol=0)
    with model.disabled():
        assert torch.equal(model(batch).logits, vit_b.model(batch).logits)
        assert (model(batch).logits - out.frame_logits).abs().max() > 0.1
    assert [result.expert_id for result in model.predict([path for path, _ in photos[:3]])] == [0, 0, 0]


@needs_shared
def test_segformer_sees_better_in_snow_and_leaves_clean_frames_alone():
    roads = SHARED / "data" / "roads"
    model = SwiTTAWrapper.from_pretrained(SHARED / "models" / "segformer-camvid")
    model.calibrate(roads / "cityscapes")
    frames = [frame for frame in acdc.find_frames(roads / "acdc", "train", 30) if frame.condition == 3]
    spotless = [*acdc.clean_frames(roads / "acdc", None, "train")[0], *list_images(roads / "cityscapes")[::8]]
    paths = [*(frame.image for frame in frames), *spotless]
    with model.disabled():
        before = model.predict(paths)
    after = model.predict(paths)

    def miou(results):
        pairs = zip(frames, results, strict=False)
        counts = sum(confusion(torch.tensor(np.array(Image.open(f.label))), torch.tensor(r.mask), 19) for f, r in pairs)
        return class_iou(counts).nanmean()

    assert miou(after) > miou(before) + 5
    assert np.mean([a.mask == b.mask for a, b in zip(after[30:], before[30:], strict=True)]) >= 0.99
