"""An expert that does harm is noticed with no labels, withdrawn and reported."""

import logging
from dataclasses import replace

import pytest
import torch
from tiny import base, calibrated, logits_of, noisy, picture_folder, saved_base, snapshot, tinted

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.cli.main import main
from hf_swiftta.experts import standing
from hf_swiftta.experts.standing import Standing, digest, fault_in, hearings_of


def answers(labels, strength=6.0):
    return torch.randn(len(labels), 50) + strength * torch.nn.functional.one_hot(labels, 50)


def verdict(own, witness, distinct=True, usual=None):
    return fault_in(hearings_of(digest(own), digest(witness), [distinct] * len(own)), usual)


@pytest.mark.parametrize("seed", range(5))
def test_verdicts(seed):
    torch.manual_seed(seed)
    labels, one = torch.randperm(50)[:16], torch.zeros(16, dtype=torch.long)
    sound, run = answers(labels), answers(one)
    assert verdict(sound + torch.randn(16, 50), sound) is None
    assert verdict(sound, sound + 20 * torch.randn(50)) is None  # the base is biased, and the expert is not
    assert verdict(sound, 0.1 * torch.randn(16, 50)) is None  # the base is lost
    assert verdict(run + 5 * torch.eye(50)[0], run - 2 * torch.eye(50)[0]) is None  # a true run
    assert verdict(torch.randn(16, 50), sound) == "unrelated"
    collapsed = sound + 20 * torch.eye(50)[0]
    assert verdict(collapsed, sound) == "collapsed"
    assert verdict(collapsed, sound, distinct=False) is None and verdict(collapsed, sound, usual=0) is None


def test_a_withdrawal_ends_when_the_evidence_does():
    sound, now = answers(torch.arange(16)), Standing()
    for own, fault in ((torch.randn(16, 50), "unrelated"), (torch.randn(16, 50), "unrelated"), (sound, None)):
        now = now.after(torch.zeros(0), hearings_of(digest(own), digest(sound), [True] * 16), None)
        assert now.fault == fault


def ruin(model, expert_id):
    def change(bank):
        expert = bank.get(expert_id)
        name = "total" if "total" in expert.tensors else "layer_norms"
        ruined = (3000 if name == "total" else 3) * torch.randn_like(expert.tensors[name])
        # The guard's copy too, as in a bank that was saved ruined.
        resume = expert.resume | ({} if name == "total" else {f"{name}.best": ruined.bfloat16()})
        return bank.with_expert(expert_id, replace(expert, tensors={**expert.tensors, name: ruined}, resume=resume))

    model._server.change_bank(change)


def withdrawn(kind):
    """A wrapper with a ruined expert, and the frames that it took to notice."""
    model = calibrated(kind, cfa="off")
    for seed in range(20):
        (expert_id,) = set(model(noisy(16, seed)).expert_ids[-4:].tolist())
    assert not any(expert.withdrawn for expert in model.experts)
    ruin(model, expert_id)
    for frames in range(8, 400, 8):
        model(noisy(8, 100 + frames))
        if model.experts[expert_id - 1].withdrawn:
            break
    return model, expert_id, frames


@pytest.mark.parametrize("kind", ["vit", "segformer", "resnet"])
def test_a_ruined_expert_is_withdrawn_within_200_frames_and_stays_so_in_its_bank(kind, caplog, tmp_path, capsys):
    model, expert_id, frames = withdrawn(kind)
    assert frames <= 200 and model.experts[expert_id - 1].alarm
    assert caplog.text.count(f"Expert {expert_id} was withdrawn") == 1
    model.save_pretrained(tmp_path)
    loaded, x = SwiTTAWrapper.from_pretrained(tmp_path, base_model=base(kind)), noisy(16, 999)
    for each in (model, loaded):
        out = each(x)
        assert not out.expert_ids.any() and out.novel.all()
        torch.testing.assert_close(out.frame_logits, logits_of(model.model, x), atol=1e-5, rtol=1e-5)
    assert snapshot(loaded) == snapshot(model)
    assert main(["inspect", str(tmp_path)]) == 0 and "withdrawn" in capsys.readouterr().out


def test_the_command_says_so_in_its_summary_and_its_report(tmp_path, capsys):
    model, expert_id, _ = withdrawn("vit")
    model.save_pretrained(tmp_path / "bank")
    frames, own = picture_folder(tmp_path / "frames", noisy(4, 999)), saved_base(tmp_path / "base")
    assert main(["run", *map(str, (tmp_path / "bank", frames, "-o", tmp_path / "out", "--base-model", own))]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "out" / "report.html").read_text("utf-8")):
        assert f"Expert {expert_id} was withdrawn" in text


def test_after_a_long_withdrawal_the_domain_gets_a_new_start(monkeypatch, caplog):
    monkeypatch.setattr(standing, "REST", 32)
    caplog.set_level(logging.INFO, "hf_swiftta")
    model, expert_id, _ = withdrawn("vit")
    model.name_expert(expert_id, "grain")
    model(noisy(32, 998))
    again = model.experts[expert_id - 1]
    assert (again.withdrawn, again.images, again.name) == (False, 0, "grain") and "serves again" in caplog.text
    assert (model(noisy(4, 999)).expert_ids == expert_id).all()


def test_an_expert_that_overflows_does_not_block_its_domain():
    model, x = calibrated(cfa="off"), noisy(20, 1)
    model(noisy(16))
    expert = model._server.keeper.state.bank.get(1)
    huge = {**expert.tensors, "layer_norms": expert.tensors["layer_norms"] + 3e38}
    model._server.change_bank(lambda bank: bank.with_expert(1, replace(expert, tensors=huge)))
    for _ in range(14):
        torch.testing.assert_close(model(x).logits, logits_of(model.model, x))
    assert model.experts[0].withdrawn and "NaN" in model.experts[0].alarm


def test_a_pin_overrules_a_withdrawal():
    model, expert_id, _ = withdrawn("vit")
    model.pin_expert(expert_id)
    assert (model(noisy(300, 999)).expert_ids == expert_id).any() and not model.experts[expert_id - 1].withdrawn


def test_an_expert_that_collapses_by_itself_is_withdrawn():
    fields = {"router": "single", "alignment_weight": 0.0, "entropy_weight": 1.0, "recentre": False, "cfa": "off"}
    model, said = calibrated(learning_rate=0.1, **fields), []
    while not any(expert.withdrawn for expert in model.experts) and len(said) < 600:
        said += model(3 * noisy(8, len(said))).logits.argmax(1).tolist()
    began = max(index for index, answer in enumerate(said) if answer != said[-1])
    assert model.experts[0].withdrawn and len(said) - began <= 200


def test_one_answer_to_everything_is_reported_once_unless_clean_images_get_it_too(caplog):
    model = calibrated("resnet", router="single", recentre=False, test_share=1e-6)
    for seed in range(14):
        said = model(tinted(8, seed) + 3).logits.argmax(1)
    assert f"got one answer, {model.config.id2label[int(said[0])]!r}" in model.experts[0].alarm
    assert caplog.text.count("one answer") == 1 and not model.experts[0].withdrawn
    same, none = torch.full((100,), 4.0), Standing().hearings
    assert Standing().after(same, none, 4).only_answer is None
    assert Standing().after(same, none, 3).after(torch.arange(10.0), none, 3).only_answer is None


def test_a_withdrawn_expert_is_exported_only_once_it_is_pinned(learnt):
    withdrawn = standing.Standing(fault="collapsed")
    learnt._server.change_bank(lambda bank: bank.with_expert(1, replace(bank.get(1), standing=withdrawn)))
    with pytest.raises(ValueError, match="Expert 1 is withdrawn.*pin it"):
        learnt.export_expert(1)
    learnt.pin_expert(1)
    assert type(learnt.export_expert(1)) is type(learnt.model)
