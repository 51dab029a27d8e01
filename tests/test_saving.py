"""Nothing that was learnt is lost to another save, a missing file or a checkpoint."""

import copy
import errno
import io
import os
import stat
import threading
import warnings

import pytest
import safetensors.torch
import torch
from commands import without_locks
from tiny import base, calibrated, clean, noisy, recipe, snapshot, tinted, trained

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.hub import folder


def load(path, kind="vit"):
    return SwiTTAWrapper.from_pretrained(path, base_model=base(kind))


def replaced(path):
    return [load(bank).experts for bank in path.glob("swiftta-replaced/*")]


@pytest.mark.parametrize("trial", ["saves", "kills"])
def test_overlapping_and_killed_saves_lose_no_bank(trial, capsys):
    recipe("endurance.py", trial, "--count", 6)
    assert "after 6 of 6 " in capsys.readouterr().out


def test_threads_may_save_and_load_one_folder(learnt, tmp_path):
    learnt.save_pretrained(tmp_path)

    def write(seed):
        for step in range(6):
            learnt(noisy(4, seed + step))
            learnt.save_pretrained(tmp_path)

    writers = [threading.Thread(target=write, args=(seed,)) for seed in (10, 20)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        for writer in writers:
            writer.start()
        while any(writer.is_alive() for writer in writers):
            assert folder.read(tmp_path).manifest.resume
    assert snapshot(load(tmp_path)) == snapshot(learnt) and not replaced(tmp_path)


def test_a_load_that_a_save_overtakes_starts_again(learnt, tmp_path, monkeypatch):
    learnt.save_pretrained(tmp_path)
    content = folder.content

    def overtaken(*arguments):
        monkeypatch.undo()
        learnt(noisy(16, 9))
        learnt.save_pretrained(tmp_path)
        return content(*arguments)

    monkeypatch.setattr(folder, "content", overtaken)
    assert snapshot(load(tmp_path)) == snapshot(learnt)


def test_a_stranger_that_saves_over_a_learnt_bank_warns_and_keeps_it(learnt, vit, tmp_path):
    learnt.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="another bank.*swiftta-replaced"):
        vit.save_pretrained(tmp_path)
    for seed in range(3):
        vit(tinted(16, seed))
        vit.save_pretrained(tmp_path)
    assert load(tmp_path).experts == vit.experts and replaced(tmp_path) == [learnt.experts]


def test_two_writers_that_take_turns_leave_one_copy(learnt, vit, tmp_path):
    with pytest.warns(UserWarning, match="another bank"):
        for seed in range(4):
            for model in (learnt, vit):
                model(noisy(16, 10 + seed))
                model.save_pretrained(tmp_path)
    assert load(tmp_path).experts == vit.experts and replaced(tmp_path) == [learnt.experts]


@pytest.mark.parametrize("way", ["load", "reload", "merge"])
def test_going_on_from_a_bank_is_silent(learnt, vit, tmp_path, way):
    learnt.save_pretrained(tmp_path)
    model = load(tmp_path) if way == "load" else vit
    if way != "load":
        getattr(model, way)(tmp_path)
    model(noisy(16, 9))
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.save_pretrained(tmp_path)
    assert not replaced(tmp_path)


@pytest.mark.parametrize("spoil", [os.remove, lambda path: os.truncate(path, 100), lambda path: os.truncate(path, 0)])
def test_a_bank_opens_without_its_resume_file(learnt, tmp_path, spoil):
    learnt.save_pretrained(tmp_path)
    spoil(next(tmp_path.glob("swiftta-resume-*")))
    with pytest.warns(UserWarning, match="without its resume state"):
        model = load(tmp_path)
    with model.frozen(), learnt.frozen():
        assert torch.equal(model(noisy(4, 9)).frame_logits, learnt(noisy(4, 9)).frame_logits)
    model(noisy(32, 9))
    assert model.experts[0].steps > learnt.experts[0].steps


@pytest.mark.filterwarnings("ignore:pixel_values")
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("vit", {"layer_norms": True}),
        *((kind, {"router": "single"}) for kind in ("vit", "segformer", "resnet")),
        *((kind, {"preset": "paper"}) for kind in ("vit", "resnet")),
    ],
)
def test_no_frame_however_large_spoils_a_save(kind, fields, tmp_path):
    model = trained(kind, **fields)
    for power in (4, 7, 8, 12, 18, 30):
        pixels = noisy(10, power)
        pixels[3] *= 10.0**power
        try:
            model(pixels)
        except ValueError as error:
            assert "NaN or infinite" in str(error)
        model.save_pretrained(tmp_path)
        assert snapshot(load(tmp_path, kind)) == snapshot(model)


def test_a_bank_that_would_not_load_is_not_saved(learnt, tmp_path):
    learnt.save_pretrained(tmp_path)
    before, expert = snapshot(learnt), learnt._server.keeper.state.bank.get(1)
    ruined = expert.with_state("spectrum", {n: t * torch.nan for n, t in expert.state["spectrum"].items()}, 0)
    learnt._server.change_bank(lambda bank: bank.with_expert(1, ruined))
    with pytest.raises(ValueError, match=r"Nothing was saved.*experts\.1"):
        learnt.save_pretrained(tmp_path)
    assert snapshot(load(tmp_path)) == before


def test_a_file_system_that_cannot_sync_a_folder(learnt, tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    learnt.save_pretrained(tmp_path)
    assert snapshot(load(tmp_path)) == snapshot(learnt)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL])
def test_a_file_system_with_no_locks(learnt, tmp_path, monkeypatch, code):
    (tmp_path / ".swiftta.lock").touch()  # as a kill leaves it
    without_locks(monkeypatch, code)
    with pytest.warns(UserWarning, match="has no locks"):
        learnt.save_pretrained(tmp_path)
    assert snapshot(load(tmp_path)) == snapshot(learnt)


def through_torch(entries):
    file = io.BytesIO()
    torch.save(entries, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(entries):
    return safetensors.torch.load(safetensors.torch.save(entries))


@pytest.mark.parametrize(
    ("kind", "store"),
    [
        *((kind, through_torch) for kind in ("vit", "segformer", "plain")),
        *((kind, through_safetensors) for kind in ("distilled", "resnet")),
    ],
)
def test_a_state_dict_carries_the_bank(kind, store):
    model = trained(kind)
    fresh = SwiTTAWrapper(base(kind, seed=5), model.swiftta_config, image_processor=model.image_processor)
    torch.nn.ModuleList([fresh]).load_state_dict(store(torch.nn.ModuleList([model]).state_dict()))
    assert torch.equal(fresh(noisy(16, 9)).logits, model(noisy(16, 9)).logits)
    assert snapshot(fresh) == snapshot(model)


def test_a_state_dict_with_no_bank_says_so_and_never_strands_experts(learnt):
    def weights(model):
        return {name: tensor for name, tensor in model.state_dict().items() if name.startswith("model.")}

    before = snapshot(learnt)
    with pytest.warns(UserWarning, match="holds no experts.*save_pretrained"):
        learnt.load_state_dict(weights(copy.deepcopy(learnt)))
    with pytest.raises(ValueError, match="other base weights and no bank"):
        learnt.load_state_dict(weights(SwiTTAWrapper(base(seed=1))))
    with pytest.raises(ValueError, match="another model"):
        learnt.load_state_dict(SwiTTAWrapper(base(labels=3)).state_dict())
    assert snapshot(learnt) == before
    assert torch.equal(learnt.model(clean(1)).logits, calibrated().model(clean(1)).logits)
