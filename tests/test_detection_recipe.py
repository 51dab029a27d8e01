"""The detection recipe on a tiny detector, its scores, and `bn` on frozen norms."""

import json

import numpy as np
import pytest
import torch
from commands import write_video
from nets import FrozenNorm
from tiny import clean, detector, detector_processor, picture_folder, recipe, saved_base
from torch import nn

from benchmark.datasets import detection as streams
from benchmark.datasets.reels import Reel
from benchmark.methods.bn import BatchStatistics
from benchmark.protocols.detection import Benchmark
from benchmark.scoring.detection import Outcome, mistakes, record
from hf_swiftta import SwiTTAWrapper
from hf_swiftta.tasks.detection import Boxes


def boxes(*rows):
    """Each row is a square's left edge and its score."""
    corners = np.array([[left, 0, left + 10, 10] for left, _ in rows], np.float32).reshape(-1, 4)
    return Boxes(corners, np.zeros(len(rows), np.int64), np.array([score for _, score in rows], np.float32))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A photo's true boxes are all those that `predict` finds in it."""
    root, model = tmp_path_factory.mktemp("detection"), SwiTTAWrapper(detector(), image_processor=detector_processor())
    model.model.save_pretrained(root / "model")
    detector_processor(size={"shortest_edge": 128, "longest_edge": 256}).save_pretrained(root / "model")
    picture_folder(root / "coco/source", clean(8, 1, (64, 64)))
    picture_folder(root / "coco/val", clean(4, 2, (48, 72)), "{}.png")
    with model.disabled():
        found = model.predict(root / "coco/val", threshold=0)
    content = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(4)],
        "categories": [{"id": 10 + label, "name": name} for label, name in model.config.id2label.items()],
        "annotations": [
            {"image_id": index, "category_id": 10 + label, "bbox": [left, top, right - left, bottom - top]}
            for index, own in enumerate(found)
            for label, (left, top, right, bottom) in zip(own.label_ids.tolist(), own.boxes.tolist(), strict=True)
        ],
    }
    (root / "coco/val/annotations.json").write_text(json.dumps(content))
    (root / "fixed_camera").mkdir()
    write_video(root / "fixed_camera/cars.mp4", clean(6, 3, (64, 64)))
    return root


def run(root, output, *flags):
    recipe("detection.py", "--data", root, "--model", root / "model", "--shortest-edge", 64, "--output", output, *flags)
    return {own["stream"]: own for own in json.loads((output / "results.json").read_text())["runs"]}


@pytest.mark.filterwarnings("ignore:Calibrating on only")
def test_the_recipe_scores_each_method_and_repeats_no_pass(root, tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(streams, "corrupt", lambda image, name, *_: made.append(name) or image.rotate(len(name)))
    flags = ("--streams", "coco", "--corruptions", "snow", "contrast", "--set", "bn.share=[0,1]", "--frozen", 2)
    first = run(root, tmp_path, *flags, "--images", 3)
    assert list(first) == ["coco/clean", "coco/night", "coco/mixed"] and len(made) == 6
    day, night = (first[name]["rows"][0]["ap"] for name in ("coco/clean", "coco/night"))
    assert list(day) == ["source", "autocontrast", "bn share=0", "bn share=1", "swiftta"]
    assert day["source"] == pytest.approx(100) == day["bn share=0"] and max(day["bn share=1"], night["source"]) < 99
    learning = first["coco/mixed"]["learning"]["swiftta"]
    assert learning["cost"] > 0 and learning["frozen"]["ratio_of_sums"] > 0 and learning["frozen"]["images"] == 2
    assert "coco/mixed, second half" in (tmp_path / "report.md").read_text()
    assert len(list(tmp_path.glob("cache/calibration-*"))) == 1

    monkeypatch.delattr(Benchmark, "_shown")
    monkeypatch.delattr(Benchmark, "_wrapper")
    assert run(root, tmp_path, *flags, "--images", 3, "--resume") == first
    part = run(root, tmp_path, *flags[:5], "--methods", "autocontrast", "--skip", 1, "--images", 2)
    assert [own["rows"][0]["images"] for own in part.values()] == [2, 2, 4] and len(made) == 6


def test_a_cameras_daylight_is_passed_once(root, tmp_path):
    runs = run(root, tmp_path, "--streams", "cameras", "--methods", "source")
    assert runs["cameras/cars/clean"]["mistakes"] == {"source": {"missed": 0, "false": 0}}
    assert runs["cameras/cars/night"]["rows"][0]["images"] == 4
    assert len(list(tmp_path.glob("cache/boxes-*"))) == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--methods", "tent"), "tent does not suit a detector"),
        (("--set", "bn.share=2"), "from 0 to 1"),
        (("--skip", 4), "leaves none"),
        (("--streams", "cameras"), "2 images to calibrate on"),
    ],
)
def test_bad_flags_are_refused_before_any_pass(root, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(root, tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_a_classifier_is_refused(root, tmp_path):
    with pytest.raises(SystemExit, match="takes a detector"):
        recipe("detection.py", "--data", root, "--model", saved_base(tmp_path), "--output", tmp_path)


def test_a_mixed_streams_score_is_the_mean_of_its_corruptions():
    shots = [streams.Shot(Reel([], ""), boxes((0, 1)), name) for name in ("snow", "fog", "snow", "snow", "fog", "snow")]
    found = [boxes((left, 0.9)) for left in (0, 50, 0, 0, 50, 0)]
    outcomes = {"source": Outcome(found), "ours": Outcome([*found[:4], found[0], found[0]], [0, 0, 0, 1, 2, 1])}
    rows = {row["part"]: row for row in record(streams.Stream("mixed", shots), outcomes, None)["rows"]}
    assert [rows[part]["ap"]["source"] for part in ("", "/fog", "/snow")] == pytest.approx([50, 0, 100])
    assert rows[", second half"]["ap"] == pytest.approx({"source": 50, "ours": 100})
    assert [rows[part]["share_served_by_experts"]["ours"] for part in ("", "/snow, second half")] == [0.5, 1]


def test_a_daylight_box_that_is_not_sure_is_neither_missed_nor_false():
    daylight = [boxes((0, 0.9), (20, 0.8), (40, 0.6), (60, 0.6)), boxes((0, 0.2)), boxes()]
    found = [boxes((1, 0.6), (40, 0.55), (20, 0.4)), boxes((0, 0.9)), boxes((0, 0.7), (20, 0.3))]
    assert mistakes(daylight, found) == {"missed": 1, "false": 2}


@pytest.mark.parametrize("share", [0.3, 1])
@pytest.mark.parametrize("kind", [FrozenNorm, nn.BatchNorm2d])
def test_bn_mixes_the_batchs_statistics_with_the_stored_ones(kind, share):
    norm, x = kind(3), 2 * torch.randn(2, 3, 5, 4) + 1
    mean = share * x.mean((0, 2, 3)) + (1 - share) * norm.running_mean
    variance = share * x.var((0, 2, 3), correction=0) + (1 - share) * norm.running_var
    expected = nn.functional.batch_norm(x, mean, variance, norm.weight, norm.bias)
    torch.testing.assert_close(BatchStatistics(norm, share)(x), expected)
