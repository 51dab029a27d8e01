"""The two simple baselines, and the recipes for real shift and for one's own data, on tiny models."""

import json

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch
import transformers
from commands import write_video
from PIL import Image, ImageOps
from safetensors.torch import load_file
from tiny import base, clean, pattern, picture_folder, pictures, processor, recipe, saved_base

from benchmark.datasets import real as streams
from benchmark.datasets.photo_stream import Stream
from benchmark.datasets.reels import Reel
from benchmark.methods.recentre import Recentre
from benchmark.protocols import head
from benchmark.protocols.headless import Headless
from benchmark.protocols.real import Benchmark
from hf_swiftta import SwiTTAWrapper
from hf_swiftta.media.images import list_images, load_image

CLASSES = ("dog", "house")


def of_class(pixels, label):
    return pixels + (0.3 if label else -0.3) * torch.linspace(-1, 1, 32)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("real")
    for label, name in enumerate(CLASSES):
        picture_folder(root / "styles/photo" / name, of_class(clean(20, label), label))
        picture_folder(root / "styles/sketch" / name, of_class(pattern(16, label, 0), label))
        for domain in (0, 1):
            picture_folder(root / "own" / f"$site {domain}^$" / str(label), 0.4 * pattern(12, label, domain))
    picture_folder(root / "low_light/bright", clean(24, 5), "{}.png")
    picture_folder(root / "low_light/dark", 0.2 * clean(24, 5) - 0.7, "{}.jpg")
    for folder, name, frames in (("clips", "b", 5), ("clips", "a", 7), ("fixed_camera", "gate", 60)):
        (root / folder).mkdir(exist_ok=True)
        write_video(root / folder / f"{name}.mp4", clean(frames, frames, (32, 48)))
    (root / "clips/labels.json").write_text(json.dumps({"b": [0, 1], "a": list(range(10))}))
    picture_folder(root / "source", clean(40))
    for kind in ("vit", "resnet", "segformer"):
        saved_base(root / kind, kind)
    return root


def test_recentring_the_logits_is_recentring_the_heads_input():
    net, stream = base("vit").eval().requires_grad_(False), pattern(23, 0, 0)
    source, features = (net.vit(pixels).last_hidden_state[:, 0] for pixels in (clean(30), stream))
    moved = [features[0], *(features[i] - features[:i].mean(0) + source.mean(0) for i in range(1, 23))]
    recentre = Recentre()
    recentre.calibrate(net(clean(30)).logits)
    answers = torch.cat([recentre(net(batch).logits) for batch in stream.split(5)])
    torch.testing.assert_close(answers, net.classifier(torch.stack(moved)), atol=1e-4, rtol=0)


def test_the_head_is_penalised_logistic_regression():
    features, labels = torch.randn(30, 4) + 3, torch.arange(30) % 3

    def loss(values):
        weight, bias = values[:12].reshape(3, 4), values[12:]
        scores = scipy.special.log_softmax(features.double().numpy() @ weight.T + bias, axis=1)
        return (weight**2).sum() / 2 - scores[range(30), labels.numpy()].sum()

    fitted, best = head.fitted(features, labels), scipy.optimize.minimize(loss, np.zeros(15))
    assert loss(torch.cat([fitted["weight"].flatten(), fitted["bias"]]).numpy()) == pytest.approx(best.fun, abs=1e-3)


def test_night_has_a_sensors_light_and_fresh_noise_in_each_frame():
    reel = Reel([lambda: Image.new("RGB", (200, 200), (230,) * 3)] * 2, "").at_night(0)
    first, second, again = (np.asarray(reel.frames[index]()) for index in (0, 1, 0))
    light, photons = (first / 255) ** 2.2, 16 * (230 / 255) ** 2.2
    assert (light.mean(), light.var()) == pytest.approx((photons / 4000, photons / 4000**2 + 4e-8), rel=0.05)
    assert np.array_equal(first, again) and not np.array_equal(first, second)


def test_the_public_layouts(tmp_path):
    for part in ("our485", "eval15"):
        for name, level in (("low", -0.9), ("high", 0.5)):
            picture_folder(tmp_path / "LOL" / part / name, 0.01 * clean(3) + level)
    (stream,) = streams.low_light(tmp_path / "LOL")
    assert len(stream.reel) == 6 and np.mean(stream.reel.frames[4]()) < 20 < 180 < np.mean(stream.truth.frames[4]())
    for name in ("cows", "unlabelled"):
        picture_folder(tmp_path / "DAVIS/JPEGImages/480p" / name, clean(3, size=(32, 64)), "{:05}.jpg")
    (tmp_path / "DAVIS/labels.json").write_text('{"cows": [345, 346]}')
    day, _ = streams.clips(tmp_path / "DAVIS", 0)
    assert day.truth == [[345, 346]] * 3 and day.reel.frames[2]().size == (256, 256)
    (tmp_path / "DAVIS/labels.json").write_text('{"bear": [294]}')
    with pytest.raises(ValueError, match="'bear'"):
        list(streams.clips(tmp_path / "DAVIS", 0))


def records(folder):
    return {
        (r["model"].rpartition("/")[2], r["stream"]): r
        for r in json.loads((folder / "results.json").read_text())["runs"]
    }


def answers(model, images):
    with model.disabled():
        return np.array([result.label_id for result in model.predict(images)])


def autocontrast(image):
    return ImageOps.autocontrast(image, cutoff=0.5, preserve_tone=True)


@pytest.mark.filterwarnings("ignore:.*calibrat")
def test_one_command_runs_every_stream_and_a_rerun_repeats_no_baseline(root, tmp_path, capsys, monkeypatch):
    command = ("real.py", "--data", root, "--models", root / "vit", root / "resnet", "--output", tmp_path, "--every", 2)
    with pytest.raises(SystemExit, match="--source"):
        recipe(*command)
    command += ("--source", root / "source", "--segmenter", root / "segformer")
    recipe(*command)
    first = records(tmp_path)
    assert len(first) == 2 * 8 + 2 and capsys.readouterr().out.count("cameras/gate/night") == 3
    assert [first["vit", f"styles/sketch/{name}"]["images"] for name in ("sorted", "shuffled, second half")] == [32, 16]
    assert (
        first["vit", "styles/sketch/sorted"]["errors"]["recentre"]
        != first["vit", "styles/sketch/shuffled"]["errors"]["recentre"]
    )
    assert first["vit", "styles/sketch/shuffled"]["errors"]["recentre"] < 30
    assert first["vit", "clips/night"]["errors"]["ours"] <= 100 * 5 / 12 + 1e-9
    day, night = (first["segformer", f"cameras/gate/{light}"] for light in ("clean", "night"))
    assert day["errors"]["unadapted"] == 0 < night["errors"]["unadapted"] and day["images"] == 20
    assert "recentre" not in night["errors"] and night["experts_created"] == len(night["experts"])

    model = SwiTTAWrapper.from_pretrained(root / "vit")
    model.calibrate(root / "source")
    dark, truth = [*map(load_image, list_images(root / "low_light/dark"))], answers(model, root / "low_light/bright")
    said = {
        "unadapted": answers(model, dark),
        "autocontrast": answers(model, map(autocontrast, dark)),
        "ours": np.array([result.label_id for at in (0, 16) for result in model.predict(dark[at : at + 16])]),
    }
    for name, own in said.items():
        assert first["vit", "low-light"]["errors"][name] == pytest.approx(100 * np.mean(own != truth))

    monkeypatch.setattr(Benchmark, "_plain", None)
    monkeypatch.setattr(head, "fitted", None)
    recipe(*command, "--streams", "styles", "--set", "cfa=off")
    again = records(tmp_path)
    assert len(again) == 6 and all(r["errors"]["ours"] == r["errors"]["before_cfa"] for r in again.values())
    monkeypatch.setattr(Benchmark, "_adapt", None)
    recipe(*command, "--resume")
    assert records(tmp_path) == first


def saved_headless(folder, model):
    model.save_pretrained(folder)
    processor().save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore:.*calibrat")
def test_a_checkpoint_with_no_head_runs_the_styles_alone(root, tmp_path, capsys, monkeypatch):
    bare = saved_headless(tmp_path / "bare", base("vit").vit)
    if (
        len(transformers.ViTForImageClassification.from_pretrained(bare, output_loading_info=True)[1]["missing_keys"])
        > 2
    ):
        pytest.skip("this transformers cannot load the ViTModel that it saved into a classifier")
    command = ("real.py", "--data", root, "--output", tmp_path / "out", "--models", bare)
    with pytest.raises(SystemExit, match="no head needs --styles"):
        recipe(*command, "--streams", "low-light")
    recipe(*command)
    assert "Left out: low-light, clips/clean, clips/night, cameras/gate/clean," in capsys.readouterr().err
    first = records(tmp_path / "out")
    recipe("real.py", "--styles", root / "styles", "--output", tmp_path / "headed", "--models", root / "vit")
    expected = {stream: record["errors"] for (_, stream), record in records(tmp_path / "headed").items()}
    assert {stream: record["errors"] for (_, stream), record in first.items()} == expected and len(expected) == 3

    torch.manual_seed(1)
    for owner, name in ((Benchmark, "_plain"), (Benchmark, "_adapt"), (head, "fitted")):
        monkeypatch.setattr(owner, name, None)
    recipe(*command, "--resume")
    assert records(tmp_path / "out") == first


def test_only_the_head_of_a_checkpoint_is_made_up(root, tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    dino = transformers.Dinov2Model(transformers.Dinov2Config(**shape))
    found = Headless.find(str(saved_headless(tmp_path, dino)))
    first, second = (found.load("bfloat16")[0] for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(first.dinov2.state_dict(), dino.bfloat16().state_dict(), atol=0, rtol=0)
    assert Headless.find(str(root / "vit")) is None and Headless.find(str(root / "source")) is None

    transformers.Dinov2Config(**shape | {"num_hidden_layers": 2}, architectures=["Dinov2Model"]).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match="lacks more"):
        found.load(None)
    (tmp_path / "model.safetensors").unlink()
    torch.save(dino.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="model.safetensors"):
        found.load(None)


@pytest.mark.filterwarnings("ignore:.*calibrat")
def test_the_benchmark_on_ones_own_domains_with_both_baselines(root, tmp_path, monkeypatch):
    command = ("own_data.py", "--data", root / "own", "--model", root / "vit", "--output", tmp_path, "--methods")
    with pytest.raises(SystemExit, match="recentre needs"):
        recipe(*command, "recentre")
    with pytest.raises(SystemExit, match="no domain 'moon'"):
        recipe(*command, "tent", "--domains", "moon")
    seen, images = [], Stream.images
    monkeypatch.setattr(Stream, "images", lambda stream: seen.append(list(images(stream))) or seen[-1])
    recipe(
        *(*command, "autocontrast", "recentre", "swiftta", "--source", root / "source", "--settings", "n1-11"),
        *("--samples", 40, "--clean", root / "own", "--clean-after", 4),
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["runs"][0]["errors"]) == ["$site 0^$", "$site 1^$"]
    assert len(results["paired"]) == 3 and all(row["low"] < row["high"] for row in results["paired"])

    model = SwiTTAWrapper.from_pretrained(root / "vit")
    source, logits = (
        model.model(model.image_processor(own, return_tensors="pt").pixel_values).logits
        for own in (pictures(clean(40)), seen[0])
    )
    recentred = [logits[0], *(logits[i] - logits[:i].mean(0) + source.mean(0) for i in range(1, 44))]
    expected = {
        "autocontrast": answers(model, map(autocontrast, seen[0])),
        "recentre": torch.stack(recentred).argmax(1),
    }
    for name, own in expected.items():
        (trace,) = tmp_path.glob(f"jobs/{name}-*/trace.safetensors")
        assert load_file(trace)["predicted"].tolist() == own.tolist() != logits.argmax(1).tolist()
