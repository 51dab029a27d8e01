"""`swiftta run` that is stopped, killed, given several inputs or shared among processes; and `swiftta merge`."""

import itertools
import json
import os
import shutil
import signal

import pytest
import torch
from cameras import PASSWORD, Server, mjpeg, until
from commands import Page, rows, started, status, swiftta, write_video
from tiny import (
    clean,
    free_port,
    mixed,
    noisy,
    pattern,
    picture_folder,
    pictures,
    python,
    saved_base,
    tinted,
    two_processes,
)

from hf_swiftta import SwiTTAWrapper

FLAGS = ("--save-every", 8, "--batch-size", 4)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    source = picture_folder(root / "clean", clean(100))
    for kind in ("vit", "segformer"):
        assert swiftta("calibrate", saved_base(root / f"{kind}-base", kind), source, "-o", root / kind) == 0
    picture_folder(root / "gate", torch.cat([noisy(24), tinted(24)]))
    picture_folder(root / "dock", torch.cat([pattern(24, 1, 1), noisy(24, 1)]))
    (picture_folder(root / "short", noisy(14)) / "frame5.png").write_bytes(b"damaged")
    write_video(root / "yard.mp4", tinted(7))
    return root


def written(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path: (folder / path).read_bytes() for path in paths if not any(part[0] == "." for part in path.parts)}


def on_call(patch, number, action):
    predict, calls = SwiTTAWrapper.predict, itertools.count()

    def interrupted(*arguments, **keywords):
        if next(calls) == number:
            action()
        return predict(*arguments, **keywords)

    patch.setattr(SwiTTAWrapper, "predict", interrupted)


KILLER = """
import itertools, os, signal, sys
from hf_swiftta.cli.main import main
from hf_swiftta.cli.predictions import Predictions
import transformers
transformers.ViTForImageClassification, transformers.SegformerForSemanticSegmentation, transformers.AutoImageProcessor

def dying(call):
    def counted(*arguments):
        if next(moments) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*arguments)
    return counted

root, step, *arguments = sys.argv[1:]
for last in itertools.count(0, int(step)):
    if not os.fork():
        moments = itertools.count()
        os.replace, Predictions.add = dying(os.replace), dying(Predictions.add)
        main([*arguments, "-o", f"{root}/{last}"])
        os._exit(0)
    if not os.wait()[1]:
        break
"""


@pytest.mark.parametrize(("kind", "form", "step"), [("vit", "csv", 3), ("segformer", "jsonl", 17)])
def test_a_run_that_is_killed_at_any_moment_resumes_to_the_same_files(site, tmp_path, kind, form, step):
    command = ("run", site / kind, site / "short", site / "yard.mp4", "--format", form, *FLAGS)
    assert swiftta(*command, "-o", tmp_path / "whole") == 3
    python("-c", KILLER, tmp_path / "killed", step, *command)
    killed = list((tmp_path / "killed").iterdir())
    assert len(killed) > 40 // step and SwiTTAWrapper.from_pretrained(tmp_path / "whole" / "bank").experts
    for output in killed:
        assert swiftta(*command, "-o", output, "--resume") == 3
        assert written(output) == written(tmp_path / "whole"), output.name


@pytest.mark.parametrize("mode", ["adapt", "frozen", "disabled"])
def test_a_hangup_saves_and_the_advice_is_to_resume(site, tmp_path, capsys, request, mode):
    outer = signal.signal(signal.SIGHUP, lambda *_: None)  # under nohup it is ignored, which the command respects
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, outer))
    command = ("run", site / "vit", site / "gate", "--mode", mode, "-o")
    assert swiftta(*command, tmp_path / "whole") == 0
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, 1, lambda: signal.raise_signal(signal.SIGHUP))
        assert swiftta(*command, tmp_path / "out") == 129 and len(rows(tmp_path / "out")) == 32
    capsys.readouterr()
    assert swiftta(*command, tmp_path / "out") == 1
    advice = capsys.readouterr().err
    assert "--resume" in advice and "--overwrite" not in advice
    for _ in range(2):
        assert swiftta(*command, tmp_path / "out", "--resume") == 0
        assert written(tmp_path / "out") == written(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda root: None, ["--set", "cfa=off"], "--set was not given"),
        (lambda root: os.truncate(root / "out" / ".checkpoint" / "0" / "ledger", 99), [], "ledger is damaged"),
        (lambda root: os.truncate(root / "out" / "predictions.csv", 99), [], "predictions.csv has been changed"),
        (lambda root: shutil.rmtree(root / "out" / "bank"), [], "bank has been changed or removed"),
    ],
)
def test_a_run_that_cannot_be_resumed_is_left_as_it_is(site, tmp_path, capsys, change, flags, message):
    command = ("run", site / "vit", shutil.copytree(site / "gate", tmp_path / "gate"), "-o", tmp_path / "out")
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, 0, lambda: signal.raise_signal(signal.SIGTERM))
        assert swiftta(*command) == 143
    change(tmp_path)
    before = written(tmp_path / "out")
    assert swiftta(*command, "--resume", *flags) == 1
    assert message in capsys.readouterr().err and written(tmp_path / "out") == before


@pytest.mark.parametrize("blocked", ["out", "out/bank", "out/masks"])
def test_an_unwritable_output_is_found_before_the_first_frame(site, tmp_path, capsys, monkeypatch, blocked):
    (tmp_path / blocked).parent.mkdir(exist_ok=True)
    (tmp_path / blocked).touch()
    on_call(monkeypatch, 0, lambda: pytest.fail("a frame was served"))
    assert swiftta("run", site / "segformer", site / "gate", "-o", tmp_path / "out", "--overwrite") == 1
    assert "is a file" in capsys.readouterr().err


def test_several_inputs_get_a_stream_each(site, tmp_path):
    assert swiftta("run", site / "vit", site / "gate", site / "dock", "-o", tmp_path) == 0
    model = SwiTTAWrapper.from_pretrained(site / "vit")
    expected = [(name, r.file, r.label) for name in ("gate", "dock") for r in model.predict(site / name, stream=name)]
    assert [(row["stream"], row["file"], row["label"]) for row in rows(tmp_path)] == expected
    assert SwiTTAWrapper.from_pretrained(tmp_path / "bank").experts == model.experts


def test_a_live_run_drops_frames_resumes_and_keeps_the_password_to_itself(site, tmp_path, capsys):
    with Server(mjpeg(lambda: itertools.cycle(pictures(mixed(30))))) as server:
        for _ in range(2):
            with pytest.MonkeyPatch.context() as patch:
                on_call(patch, 8, lambda: signal.raise_signal(signal.SIGTERM))
                assert swiftta("run", site / "vit", server.url(), "-o", tmp_path, "--resume", "--batch-size", 1) == 143
    numbers, said = [int(row["frame"]) for row in rows(tmp_path)], capsys.readouterr()
    assert numbers == sorted(set(numbers)) and len(numbers) == 18 < numbers[-1] and "dropped" in said.out
    assert PASSWORD not in said.out + said.err
    assert not any(PASSWORD.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_two_processes_end_with_the_bank_that_merge_makes(site, tmp_path, capsys):
    for name in ("gate", "dock"):
        assert swiftta("run", site / "vit", site / name, "-o", tmp_path / name) == 0
    banks = (tmp_path / "gate" / "bank", tmp_path / "dock" / "bank")
    assert swiftta("merge", *banks, "-o", tmp_path / "merged") == 0
    merged = SwiTTAWrapper.from_pretrained(tmp_path / "merged").experts
    assert len(merged) == 3 and "Experts: 3" in capsys.readouterr().out

    command = ("-m", "hf_swiftta", "run", site / "vit-base", site / "gate", site / "dock", "-o", tmp_path / "both")
    two_processes(*command, "--calibrate", site / "clean")
    assert SwiTTAWrapper.from_pretrained(tmp_path / "both" / "bank").experts == merged
    both, apart = rows(tmp_path / "both"), rows(tmp_path / "gate") + rows(tmp_path / "dock")
    assert [row["score"] for row in both] == [row["score"] for row in apart]
    assert both[23]["expert_id"] == both[-1]["expert_id"] != "0" and both[71]["expert_id"] == str(merged[-1].id)
    assert "dock" in Page(tmp_path / "both" / "report.html").text


def test_machines_that_share_no_files_stop_together_and_resume(site, tmp_path):
    long = picture_folder(tmp_path / "long", noisy(80))
    command = ["run", site / "segformer", site / "yard.mp4", long, "--resume"]

    def machines():
        meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        return [started(swiftta, *command, "-o", tmp_path / rank, RANK=rank, **meeting) for rank in "01"]

    first, second = machines()
    until(lambda: (tmp_path / "1" / "masks" / "long" / "frame12.png").exists())
    second.terminate()
    assert (status(first), status(second)) == (143, 0) and 13 <= len(rows(tmp_path / "0")) < 87
    (long / "frame0.png").rename(long / "first.png")
    (long / "frame1.png").unlink()
    assert list(map(status, machines())) == [0, 0]
    table, bank = rows(tmp_path / "0"), tmp_path / "0" / "bank"
    assert [int(row["frame"]) for row in table] == [*range(7), *range(80)] and table[7]["file"] == "first.png"
    assert all((tmp_path / "0" / row["mask"]).exists() for row in table) and not (bank / "swiftta-replaced").exists()
    assert {row["expert_id"] for row in table} <= {
        "0",
        *(str(e.id) for e in SwiTTAWrapper.from_pretrained(bank).experts),
    }
    assert swiftta("run", site / "vit", site / "yard.mp4", "-o", tmp_path / "0", "--overwrite") == 0
    assert not (tmp_path / "0" / "masks").exists() and len(rows(tmp_path / "0")) == 7


def test_merge_refuses_with_the_reason_and_writes_nothing(site, tmp_path, capsys):
    assert swiftta("calibrate", site / "vit-base", site / "gate", "-o", tmp_path / "other") == 0
    before = json.loads((tmp_path / "other" / "swiftta_config.json").read_text())
    for other, output, reason in (
        (site / "segformer", "new", "another base model"),
        (tmp_path / "other", "new", "calibrated on different images"),
        (site / "vit", "other", "already holds a bank"),
    ):
        assert swiftta("merge", site / "vit", other, "-o", tmp_path / output) == 1
        assert reason in capsys.readouterr().err and not (tmp_path / "new").exists()
    assert json.loads((tmp_path / "other" / "swiftta_config.json").read_text()) == before
