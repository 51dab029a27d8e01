import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from tiny import calibrated, clean, picture_folder, pictures, processor

from hf_swiftta.media import images, processors

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = np.repeat(RGB[..., :1], 3, axis=2)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(RGB[..., 0]), GREY),
        ("palette.png", Image.fromarray(RGB).quantize(256), RGB),
        ("rgba.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("clear.png", Image.new("RGBA", (8, 6), (9, 9, 9, 0)), np.full_like(RGB, 255)),
        ("cmyk.tiff", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("deep.png", Image.fromarray(RGB[..., 0].astype(np.uint16) * 257), GREY),
        ("deep.pgm", Image.fromarray(RGB[..., 0].astype(np.uint16) * 257), GREY),
        ("big-endian.tif", Image.fromarray((RGB[..., 0].astype(np.uint16) << 8).astype(">u2")), GREY),
    ],
)
def test_every_mode_gives_the_picture_that_it_shows(name, image, expected, tmp_path):
    image.save(tmp_path / name)
    assert np.array_equal(images.load_image(tmp_path / name), expected)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(images.load_image(tmp_path / "turned.png"), RGB)
    with Image.open(tmp_path / "turned.png") as opened:
        assert np.array_equal(images.load_image(images.load_image(opened)), RGB)


def test_unreadable_files_are_named(tmp_path, monkeypatch):
    pictures(clean(1))[0].save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:300])
    Image.fromarray(np.full((4, 4), 3000, np.float32)).save(tmp_path / "float.tif")
    for name, cause in (("cut.png", "truncated"), ("float.tif", "no known range")):
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            images.load_image(tmp_path / name)
    monkeypatch.setattr("hf_swiftta.media.picture.MAX_PIXELS", 100)
    with pytest.raises(ValueError, match="32 x 32"):
        images.load_image(tmp_path / "whole.png")


def test_listing(tmp_path):
    wanted = ["[a]/x.jpeg", "frame2.JPG", "Frame3.png", "frame10.png"]
    for name in [*wanted, ".DS_Store", "._frame2.JPG", ".cache/a.png", "notes.txt", "a_gtFine_labelIds.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert images.list_images(tmp_path) == [tmp_path / name for name in wanted]


@pytest.mark.parametrize("height", [1, 3])
def test_a_thin_image_keeps_its_colours(height):
    pixels = processors.preprocess(processor(), Image.new("RGB", (20, height), (255, 0, 255)))
    assert pixels.mean((1, 2)).tolist() == [1, -1, 1]


def test_every_form_of_clean_data_gives_one_calibration(tmp_path):
    model, shown = calibrated("segformer"), pictures(clean(16))
    folder = picture_folder(tmp_path, clean(16))
    encoded = model.image_processor(shown, return_tensors="pt")
    pixels = encoded.pixel_values
    labelled = torch.utils.data.TensorDataset(pixels, torch.zeros(16))
    digests = set()
    for form in (
        *(folder, str(folder), shown, iter(shown), images.list_images(folder), pixels, pixels.split(5), encoded),
        datasets.Dataset.from_dict({"image": shown, "label": [0] * 16}),
        datasets.Dataset.from_dict({"pixel_values": pixels.tolist()}).with_format("torch"),
        labelled,
        torch.utils.data.DataLoader(labelled, batch_size=6),
    ):
        model.calibrate(form)
        digests.add(model._binding.package(model._server, False, None).manifest.tensors.sha256)
    assert len(digests) == 1


def test_a_large_set_is_sampled_evenly():
    assert list(images.spread(range(100), 4)) == [0, 25, 50, 75]
