"""The manual's figures are those of the committed results, and the recipes that make results and data run."""

import json
import re
import runpy

import numpy as np
import pytest
from PIL import Image
from tiny import ROOT, clean, needs_segformer_processor, picture_folder, recipe

from benchmark.datasets import acdc
from hf_swiftta import SwiTTAWrapper

RESULTS = runpy.run_path(str(ROOT / "recipes" / "results.py"))


def test_the_pages_agree_with_the_results():
    pages = dict(RESULTS["pages"](ROOT))
    assert {page.name for page in pages} >= {"README.md", "results.md", "architectures.md"}
    for page, text in pages.items():
        assert page.read_text("utf-8") == text, "Run python recipes/results.py"


def test_every_result_is_of_a_listed_command_and_names_no_folder_of_a_machine():
    found = RESULTS["finished"](ROOT)
    assert found.keys() == {path.stem for path in (ROOT / "results").glob("*.json")}
    for name, result in found.items():
        assert result["versions"]["torch"] and result["hardware"]["cpu"]
        # A detection row's part is the end of a stream's name, such as "/snow".
        assert not re.search(r'(?<!"part": )[" ](/\w|[A-Z]:\\)', json.dumps(result)), name


def test_a_run_is_made_once_and_again_when_its_command_changes(tmp_path):
    (tmp_path / "results" / "pages").mkdir(parents=True)
    (tmp_path / "results" / "pages" / "README.md").write_text("Frames: {{ (results.trial | rows)[-1].Frames }}")
    marks = RESULTS["START"].format("README.md") + RESULTS["END"]
    (page := tmp_path / "README.md").write_text(f"Above\n{marks}Below\n")
    (listed := tmp_path / "results" / "runs.toml").write_text('trial = "endurance.py stream --count 20"')
    recipe("results.py", "--root", tmp_path, "--data", tmp_path)
    assert re.fullmatch(r"Above\n<.*>\n\nFrames: 20\n\n<.*>\nBelow\n", written := page.read_text())
    recipe("results.py", "--root", tmp_path, "--data", tmp_path / "nowhere")  # where no run could start
    listed.write_text('trial = "endurance.py stream --count 30"')
    with pytest.raises(SystemExit, match="missing or out of date"):
        recipe("results.py", "--root", tmp_path)
    with pytest.raises(SystemExit, match="No run is named 'trail'"):
        recipe("results.py", "trail", "--root", tmp_path, "--data", tmp_path)
    assert page.read_text() == written


@needs_segformer_processor
def test_camvid_becomes_road_data_and_a_model(tmp_path):
    stripes = np.arange(12, dtype=np.uint8).repeat(4)[None].repeat(36, 0)
    for split, drive in (("train", "0006R0"), ("val", "0016E5"), ("test", "Seq05VD"), ("train", "0001TP")):
        picture_folder(tmp_path / split, clean(3, 0, (36, 48)), f"{drive}_{{}}.png")
        (tmp_path / f"{split}annot").mkdir(exist_ok=True)
        for index in range(3):
            Image.fromarray(stripes).save(tmp_path / f"{split}annot" / f"{drive}_{index}.png")
    recipe("camvid.py", tmp_path, "-o", out := tmp_path / "out", "--steps", 1, "--device", "cpu")

    acdc.check_labels(frames := acdc.find_frames(out / "ROADS", "train", None))
    assert [acdc.CONDITIONS[frame.condition] for frame in frames] == ["fog", *["night"] * 3, "rain", "snow"]
    across = dict.fromkeys(np.asarray(Image.open(frames[0].label))[0].tolist())
    assert list(across) == [10, 2, 5, 0, 1, 8, 7, 4, 13, 11, 12, 255]
    assert len(acdc.clean_frames(out / "ROADS", out / "CLEAN_ROADS", "train")[0]) == 6
    acdc.check_classes("trained", SwiTTAWrapper.from_pretrained(out / "SMALL_SEGFORMER").config.id2label)
    with pytest.raises(SystemExit, match="ROADS exists"):
        recipe("camvid.py", tmp_path, "-o", out)
