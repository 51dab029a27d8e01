"""The manual's snippets run, on tiny models that stand in folders named like the real ones."""

import dataclasses
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny import ROOT, calibrated, clean, noisy, picture_folder, pictures, saved_base

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper
from hf_swiftta.cli.main import main
from hf_swiftta.hub import folder, remote

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page, program):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(program)]


@pytest.fixture
def desk(tmp_path, monkeypatch):
    def push(package, repo_id, **_):  # test_hub.py has the real client
        folder.write(Path(repo_id), package)
        return SimpleNamespace(pr_url=None, commit_url=repo_id)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(remote, "push", push)
    saved_base("nvidia/segformer-b5-finetuned-cityscapes-1024-1024", "segformer")
    model = SwiTTAWrapper.from_pretrained(saved_base("my-model"))
    model.calibrate(picture_folder(tmp_path / "clean", clean(100)))
    model.save_pretrained("google/vit-base-patch16-224")
    picture_folder(tmp_path / "frames", noisy(40))
    for label in range(2):
        picture_folder(tmp_path / "labelled" / str(label), noisy(8, label))
    for name, image in zip(("frame", "gate", "dock"), pictures(noisy(3, 1)), strict=True):
        image.save(f"{name}.jpg")


@pytest.mark.parametrize(
    "name", ["README.md", "docs/quick-start.md", "docs/deployment.md", "docs/evaluate.md", "docs/api.md"]
)
def test_a_pages_snippets_run(desk, name):
    names = {}
    for block in blocks(ROOT / name, "python"):
        exec(block, names)
    assert any(isinstance(value, SwiTTAWrapper) for value in names.values())
    for command in commands(ROOT / name, "swiftta "):
        assert main(command[1:]) == 0, command
    torch.compiler.reset()


def test_the_recipes_take_the_flags_that_the_pages_give_them(monkeypatch):
    listed = [command for page in PAGES for command in commands(page, "accelerate launch")]
    assert len(listed) > 5
    for command in listed:
        start = next(index for index, word in enumerate(command) if word.startswith("recipes/"))
        monkeypatch.setattr(sys, "argv", command[start:])
        assert runpy.run_path(str(ROOT / command[start]))["parse"]()


@pytest.mark.parametrize(("column", "kind"), list(enumerate(["vit", "segformer", "resnet"])))
def test_the_reference_has_every_field_with_its_default(column, kind):
    rows = re.findall(r"^\| `(\w+)`[ *]*\| (\S+) \| (\S+) \| (\S+) \|", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    listed = {row[0]: row[1 + column] for row in rows}
    config = SwiTTAWrapper(calibrated(kind).model).swiftta_config
    for field in dataclasses.fields(SwiTTAConfig):
        assert listed[field.name] in ("-", str(getattr(config, field.name))), field.name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text("utf-8"), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
