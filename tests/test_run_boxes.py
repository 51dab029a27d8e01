"""The command with a detector."""

import json
import os
import signal

import numpy as np
import pytest
from commands import Page, rows, swiftta
from PIL import Image
from test_resume import on_call, written
from tiny import clean, detector, detector_processor, noisy, picture_folder, pictures, processor, tinted

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.cli.main import parser
from hf_swiftta.cli.predictions import Table
from hf_swiftta.media import picture
from hf_swiftta.media.processors import resized
from hf_swiftta.palette import boxed

LABELS = ["=1+1", 'a, "expert_id": 3, "b', "c,3,False\r\nd", "<script>", "car"]
EDGES = ("left", "top", "right", "bottom")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    base = detector()
    base.config.id2label = dict(enumerate(LABELS))
    base.save_pretrained(root / "base")
    detector_processor("detr").save_pretrained(root / "base")
    source = picture_folder(root / "clean", clean(40, size=(32, 48)))
    assert swiftta("calibrate", root / "base", source, "--shortest-edge", 32, "-o", root / "bank") == 0
    picture_folder(root / "gate", tinted(8, size=(64, 96)))
    picture_folder(root / "gate", noisy(2, size=(96, 64)), "tall{}.png")
    return root


def table(folder, form):
    """Each frame's file and boxes."""
    if form == "jsonl":
        lines = map(json.loads, (folder / "predictions.jsonl").read_text().splitlines())
        return {line["file"]: line["boxes"] for line in lines}
    frames = {}
    for row in rows(folder):
        frames.setdefault(row["file"], []).extend([row] if row["label"] else [])
    assert all(int(row["boxes"]) == len(frames[row["file"]]) for row in rows(folder))
    return frames


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_run_writes_what_predict_finds(site, tmp_path, form):
    every = SwiTTAWrapper.from_pretrained(site / "bank").predict(site / "gate", threshold=0)
    threshold = float(np.median([result.scores[0] for result in every]))  # so that some frames have no box
    assert swiftta("run", site / "bank", site / "gate", "-o", tmp_path, "--format", form, "--threshold", threshold) == 0
    frames = table(tmp_path, form)
    assert list(frames) == [result.file for result in every] and {bool(b) for b in frames.values()} == {False, True}
    for result, boxes in zip(every, frames.values(), strict=True):
        kept = result.scores > threshold
        names = [LABELS[index] for index in result.label_ids[kept]]
        assert [box["label"] for box in boxes] == ["'" * (form == "csv" and n[0] == "=") + n for n in names]
        numbers = np.array([[float(box[name]) for name in ("label_id", "score", *EDGES)] for box in boxes])
        expected = np.column_stack([result.label_ids, result.scores, result.boxes])[kept]
        assert numbers.reshape(-1, 6) == pytest.approx(expected, abs=0.006)
    assert len(list((tmp_path / "overlays").iterdir())) == 10 and not (tmp_path / "masks").exists()
    page = Page(tmp_path / "report.html")
    assert "Commonest labels" in page.text and "script" not in {tag for tag, _ in page.tags}
    assert "img" in {tag for tag, _ in page.tags}


def test_a_large_photos_boxes_are_in_its_own_pixels_and_drawn_to_scale(site, tmp_path, monkeypatch):
    monkeypatch.setattr(picture, "LARGE", 10_000)
    monkeypatch.setattr(picture, "LEAST_SIDE", 100)
    pictures(clean(1, size=(400, 600)))[0].save(photo := tmp_path / "large.jpg")
    drawn = []
    monkeypatch.setattr("hf_swiftta.outputs.boxed", lambda *given: drawn.append(given[1]) or boxed(*given))
    assert swiftta("run", site / "bank", photo, "-o", tmp_path / "out", "--threshold", 0) == 0
    listed = rows(tmp_path / "out")
    boxes = np.array([[float(row[name]) for name in EDGES] for row in listed])
    expected = SwiTTAWrapper.from_pretrained(site / "bank").predict(photo, threshold=0)[0].boxes
    with Image.open(tmp_path / "out" / listed[0]["overlay"]) as overlay:
        assert overlay.width < 600 and drawn[0] == pytest.approx(boxes * overlay.width / 600, abs=0.01)
    assert boxes == pytest.approx(expected, abs=0.006)


def test_a_run_that_is_cut_between_a_frames_boxes_resumes_to_the_same_files(site, tmp_path, capsys):
    command = ("run", site / "bank", site / "gate", "--threshold", 0, "-o")
    assert swiftta(*command, tmp_path / "whole") == 0
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, 4, lambda: signal.raise_signal(signal.SIGTERM))
        assert swiftta(*command, tmp_path / "out") == 143
    whole = (tmp_path / "whole" / "predictions.csv").read_bytes()
    cut = whole.index(b'"frame7.png"', whole.index(b'"frame7.png"') + 1)  # after that frame's first box
    (tmp_path / "out" / "predictions.csv").write_bytes(whole[:cut])
    assert swiftta(*command, tmp_path / "out", "--resume", "--threshold", 0.3) == 1
    assert "--threshold was 0.0, and is now 0.3" in capsys.readouterr().err
    assert swiftta(*command, tmp_path / "out", "--resume") == 0
    assert written(tmp_path / "out") == written(tmp_path / "whole")


def frame_of(count, expert_id):
    boxes = [
        {"label": LABELS[index % 5], "label_id": 3, "score": 0.5} | dict.fromkeys(EDGES, 3.0) for index in range(count)
    ]
    return {"file": LABELS[2], "frame": 3, "expert_id": expert_id, "novel": False, "boxes": boxes}


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_table_is_read_in_whole_frames_wherever_it_ends(tmp_path, form):
    file = Table(tmp_path / f"rows.{form}")
    records = [file.encode(frame_of(count, 3), first=False) for count in (3, 0, 1)]
    file.path.write_bytes(whole := file.encode(frame_of(3, 3), first=True) + b"".join(records[1:]))
    ends = len(file.header()) + np.cumsum([len(record) for record in records])
    for size in range(len(whole), 0, -1):
        os.truncate(file.path, size)
        assert [record for record, _ in file.rows()] == records[: sum(ends <= size)]


@pytest.mark.parametrize("form", ["csv", "jsonl"])
@pytest.mark.parametrize("count", [0, 3000])
def test_renumbering_changes_every_boxs_expert_and_no_text(tmp_path, form, count):
    file = Table(tmp_path / f"rows.{form}")
    file.path.write_bytes(file.encode(frame_of(count, 3), first=True))
    ((record, _),) = file.rows()
    assert file.renumbered(record, {3: 12}.get) == file.encode(frame_of(count, 12), first=False)


def test_banks_of_a_detector_are_inspected_and_merged(site, tmp_path, capsys):
    frames = picture_folder(tmp_path / "frames", tinted(16) / 2 - 0.5)
    assert swiftta("run", site / "bank", frames, "-o", tmp_path, "--size", 32, 48) == 0
    assert swiftta("merge", site / "bank", tmp_path / "bank", "-o", tmp_path / "merged") == 0
    assert SwiTTAWrapper.from_pretrained(tmp_path / "merged").experts
    assert swiftta("inspect", site / "base") == swiftta("inspect", tmp_path / "merged") == 0
    printed = capsys.readouterr().out
    assert "for object-detection" in printed and "40 clean images" in printed


def test_a_shortest_edge_keeps_the_aspect_ratio():
    usual = detector_processor(
        size={"shortest_edge": 800, "longest_edge": 1333}, pad_size={"height": 1333, "width": 1333}
    )
    images = [Image.new("RGB", size) for size in ((200, 150), (150, 200), (400, 100))]
    shapes = [resized(usual, 48)(image, return_tensors="pt").pixel_values.shape[2:] for image in images]
    assert shapes == [(48, 64), (64, 48), (20, 80)] and usual.size["shortest_edge"] == 800
    with pytest.raises(ValueError, match="--size H W"):
        resized(processor("vit"), 48)


def test_a_size_may_come_before_the_inputs():
    args = parser().parse_args(["run", "--size", "48", "64", "model", "0"])
    assert (args.size, args.model, args.inputs) == ([48, 64], "model", ["0"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((["--threshold", text], "a score from 0 to 1") for text in ("50", "-0.1", "nan", "0,5")),
        (["--shortest-edge", 0], "a whole number from 1"),
        (["--shortest-edge", 32, "--size", 32, 32], "not allowed with"),
        (["--shortest-edge", 8000], "the limit is 8192"),
    ],
)
def test_bad_flags_write_nothing(site, tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit, match=r"[12]"):
        raise SystemExit(swiftta("run", site / "bank", site / "gate", "-o", tmp_path / "out", *flags))
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
