"""Files and arrays, as cameras and phones make them, reach the model as they are."""

import io
import itertools
import struct
import warnings
from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
import transformers
from cameras import Server, film, grey, level, rtsp
from PIL import Image
from tiny import base, calibrated, clean, picture_folder, pictures, processor, snapshot

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.media.files import list_media
from hf_swiftta.media.footage import read_frames
from hf_swiftta.media.names import natural_order
from hf_swiftta.media.picture import Needs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PHOTO = np.array(pictures(clean(1))[0])
pillow_heif.register_heif_opener()


def seen(source, model=None, image_processor=None):
    """The pixel_values that the network gets."""
    wrapper = SwiTTAWrapper(model or base(), image_processor=image_processor or processor(), mode="disabled")
    given = []
    wrapper.model.base_model.embeddings.register_forward_pre_hook(lambda _, arguments: given.append(arguments[0]))
    wrapper.predict(source)
    return torch.cat(given)


def encoded(kind, first, *more, **options):
    data = io.BytesIO()
    first.save(data, kind, **({"save_all": True, "append_images": more} if more else {}), **options)
    return data.getvalue()


def tiff(values, **options):
    data = io.BytesIO()
    tifffile.imwrite(data, values, **options)
    return data.getvalue()


FORMS = {
    "array": PHOTO,
    "stack": PHOTO[None],
    "view of BGR": PHOTO[..., ::-1].copy()[..., ::-1],
    "unit floats": PHOTO / 255,
    "byte floats": PHOTO.astype(np.float32),
    "integers": PHOTO.astype(np.int64),
    "16 bits": PHOTO.astype(np.uint16) * 257,
    "bytes": encoded("PNG", Image.fromarray(PHOTO)),
    "bytearray": bytearray(encoded("BMP", Image.fromarray(PHOTO))),
    "open file": io.BytesIO(encoded("PNG", Image.fromarray(PHOTO))),
    "deep PNG": imagecodecs.png_encode(PHOTO.astype(np.uint16) * 257),
    "planar TIFF": tiff(np.moveaxis(PHOTO, 2, 0), photometric="rgb", planarconfig="separate"),
    "tiled TIFF": tiff(PHOTO, tile=(16, 16), compression="lzw"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_image_gives_the_processors_pixels(form):
    assert torch.equal(seen(FORMS[form]), processor()(Image.fromarray(PHOTO), return_tensors="pt").pixel_values)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.moveaxis(PHOTO, 2, 0), "moveaxis"),
        (PHOTO[0, 0], "height, width"),
        (PHOTO * np.nan, "NaN"),
        (PHOTO * 1e6, "no known range"),
        (b"", "empty"),
        (b"not a picture", "neither an image nor a video"),
    ],
)
def test_what_is_no_image_is_named_and_changes_nothing(learnt, source, message):
    before = snapshot(learnt)
    with pytest.raises(ValueError, match=message):
        learnt.predict([*pictures(clean(20)), source])
    assert snapshot(learnt) == before


def test_a_url_is_no_image(vit):
    with Server(rtsp) as server, pytest.raises(ValueError, match=r"^rtsp://127.0.0.1:\d+/1 is a URL"):
        vit.predict([server.url("1", "rtsp")])


@pytest.mark.parametrize("bands", [1, 2, 4, 6])
def test_a_model_gets_all_its_bands(bands):
    config = base().config
    config.num_channels = bands
    own = transformers.ViTImageProcessorPil(
        size={"height": 32, "width": 32}, image_mean=[0.5] * bands, image_std=[0.5] * bands
    )
    values = np.random.default_rng(0).integers(0, 256, (32, 32, bands), np.uint8)
    expected = torch.from_numpy(values).permute(2, 0, 1)[None] / 127.5 - 1
    layout = {"planarconfig": "contig"} if bands > 1 else {}
    for source in (values, tiff(values.squeeze(), photometric="minisblack", **layout)):
        assert torch.allclose(seen(source, transformers.ViTForImageClassification(config), own), expected, atol=1e-6)


def test_deep_values_keep_their_levels():
    ramp = np.linspace(0, 65535, 1024).astype(np.uint16).reshape(32, 32)
    assert len(seen(encoded("PNG", Image.fromarray(ramp))).unique()) == 1024
    twelve_bits = processor()
    twelve_bits.rescale_factor = 1 / 4095
    assert torch.allclose(seen(ramp // 16, None, twelve_bits), seen(ramp), atol=1e-3)


def test_a_dark_image_draws_no_warning():
    assert torch.allclose(seen(PHOTO / 255 / 9.5), (seen(PHOTO) + 1) / 9.5 - 1, atol=1e-5)


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        (PHOTO.astype(np.uint16) * 4, {}, "only 10 bits"),
        (PHOTO.astype(np.uint16) * 16, {}, "only 12 bits"),
        (PHOTO.astype(np.uint16) + 29300, {}, "thermal"),
        (PHOTO / 40, {}, "radiance"),
        (PHOTO, {"do_rescale": False}, "do_rescale"),
        (PHOTO, {"rescale_factor": 1 / 65535}, "rescale_factor"),
        (PHOTO, {"image_mean": [124.0] * 3, "image_std": [58.0] * 3}, "units"),
    ],
)
def test_a_wrong_scale_in_an_image_or_a_processor_is_named(values, settings, message):
    own = processor()
    vars(own).update(settings)
    with pytest.warns(UserWarning) as caught:
        seen(values, None, own)
    assert message in str(caught[0].message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda unit: unit / 255 * 2 - 1, "by 255 twice"),
        (lambda unit: unit * 255, "never divided"),
        (lambda unit: unit, "not normalised"),
    ],
)
def test_a_wrong_scale_in_a_tensor_is_named(vit, change, message):
    with pytest.warns(UserWarning, match=message):
        vit(change(torch.from_numpy(PHOTO).permute(2, 0, 1)[None] / 255))


@pytest.mark.parametrize("name", ["photo.jpg", "photo.mp4", "photo.dat", "photo"])
@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "HEIF", "MPO", "Motion JPEG", "video"])
def test_every_frame_of_a_file_is_read_whatever_its_name(tmp_path, kind, name):
    shown = [grey(index) for index in (4, 12, 20)]
    if kind == "video":
        data, expected = film(tmp_path / ".film.mp4", 3).read_bytes(), [0, 1, 2]
    elif kind == "Motion JPEG":
        data, expected = b"".join(encoded("JPEG", image) for image in shown), [4, 12, 20]
    else:
        data, expected = encoded(kind, *shown), [4, 12, 20]
    (tmp_path / name).write_bytes(data)
    for source in (tmp_path, tmp_path / name, data):
        frames = list(read_frames(source))
        assert [level(frame) for frame in frames] == expected and len({frame.stem for frame in frames}) == 3


@pytest.mark.parametrize("kind", ["HEIF", "AVIF", "JPEG"])
def test_a_phones_photo_opens_upright(kind):
    upright, exif = Image.new("L", (64, 96)), Image.Exif()
    upright.paste(255, (0, 0, 32, 32))
    exif[0x0112] = 6
    (frame,) = read_frames(encoded(kind, upright.rotate(90, expand=True).convert("RGB"), exif=exif.tobytes()))
    assert frame.size == (96, 64) and np.abs(np.array(frame.image.convert("L"), int) - upright).mean() < 3


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("angle", [0, 90, 180, 270])
def test_a_video_is_shown_as_a_player_would(tmp_path, angle, mirrored):
    stored = Image.new("RGB", (32, 48))
    stored.paste((255, 255, 255), (0, 0, 16, 16))
    with av.open(str(tmp_path / "clip.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=10, width=32, height=48)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        container.mux([*stream.encode(av.VideoFrame.from_image(stored)), *stream.encode()])
    data, flip = bytearray((tmp_path / "clip.mp4").read_bytes()), -1 if mirrored else 1
    cos, sin = (round(2**16 * part(np.radians(angle))) for part in (np.cos, np.sin))
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, flip * cos, -sin, 0, flip * sin, cos)  # the display matrix
    (tmp_path / "clip.mp4").write_bytes(data)
    expected = np.array(stored.resize((64, 48)).rotate(angle, expand=True), int)[:, ::flip]
    (frame,) = read_frames(tmp_path / "clip.mp4")
    assert frame.size == expected.shape[:2] and np.abs(np.array(frame.image) - expected).mean() < 3


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_a_lost_packet_costs_only_the_frames_up_to_the_next_key_frame(tmp_path, suffix):
    path, told = film(tmp_path / f"clip.{suffix}", 30), []
    assert [level(frame) for frame in read_frames(path)] == list(range(30))
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[15]
    data = path.read_bytes()
    end = data.index(bytes(packet)[-12:], packet.pos) + 12
    start = end - (188 if suffix == "ts" else packet.size)  # a transport stream loses its own packets
    path.write_bytes(data[:start] + bytes(end - start) + data[end:])
    frames = list(read_frames(path, skip=told.append))
    assert told and {*range(15), *range(20, 30)} <= {level(frame) for frame in frames}
    assert frames[-1].number == 29 - (suffix == "ts")


@pytest.mark.parametrize("kind", ["mp4", "mkv", "TIFF", "GIF"])
def test_a_file_that_is_cut_short_gives_its_first_frames_and_says_so(tmp_path, kind):
    if kind.isupper():
        data = encoded(kind, *pictures(clean(30)))
    else:
        data = film(tmp_path / f"clip.{kind}", 300, **({"movflags": "faststart"} if kind == "mp4" else {})).read_bytes()
    with pytest.warns(UserWarning, match="Cannot read"):
        assert len(list(read_frames(data[: len(data) * 7 // 8]))) >= 20


@pytest.mark.parametrize(
    "names",
    [
        ["frame2.png", "Frame3.png", "frame10.png"],
        ["t0.png", "t0.25.png", "t0.5.png", "t1.png", "t1.05.png", "t1.5.png", "t10.png"],
        ["1700000000.099.jpg", "1700000000.1.jpg", "1700000001.jpg"],
        ["v1.2.9.png", "v1.2.10.png"],
        ["2024-1-9.png", "2024-1-10.png", "2024-02-01.png"],
        ["day2/9.png", "day2/10.png", "day10/1.png"],
    ],
)
def test_names_are_in_a_persons_order(names):
    assert all(natural_order(first) < natural_order(second) for first, second in itertools.pairwise(names))


def test_links_give_each_file_once(tmp_path):
    root, outside = picture_folder(tmp_path / "in", clean(3)), picture_folder(tmp_path / "out", clean(1))
    for name, target in {"latest": ".", "up": "..", "a": outside, "b": outside, "last.png": "frame2.png"}.items():
        (root / name).symlink_to(target)
    names = [path.relative_to(root).as_posix() for path in list_media(root)]
    assert names == ["a/frame0.png", "frame0.png", "frame1.png", "frame2.png"]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_a_large_photo_is_shrunk_as_it_is_read_and_keeps_its_answer(kind):
    large = Image.fromarray(PHOTO).resize((4000, 3000))
    data = encoded(kind, large)
    (frame,) = read_frames(data, Needs(side=32))
    assert frame.size == (3000, 4000) and frame.image.size == (1000, 750)
    assert torch.allclose(seen(data), processor()(large, return_tensors="pt").pixel_values, atol=0.02)
    with warnings.catch_warnings(action="ignore"):
        assert calibrated("segformer").predict(data)[0].mask.shape == (3000, 4000)


def test_results_say_where_their_frames_came_from(vit, tmp_path):
    picture_folder(tmp_path, clean(1))
    film(tmp_path / "gate.mp4", 2)
    places = [(result.file, result.frame, result.seconds) for result in vit.predict(tmp_path)]
    assert places == [("frame0.png", 0, None), ("gate.mp4", 1, 0), ("gate.mp4", 2, 0.1)]
