"""Re-centring: a bias towards one class is undone, and a true run of one is not."""

from dataclasses import replace

import pytest
import torch
from tiny import base, calibrated, clean, noisy, tinted

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper
from hf_swiftta.experts import depth
from hf_swiftta.experts.head import PRIOR_SCENES, Offset

CLASSES, WIDTH = 7, 200
PROTOTYPES = 3 * torch.eye(WIDTH)[:CLASSES]


def error_after(labels, shift):
    """Of a linear head on features that show their class, once their offset has been measured and taken away."""

    def readings(labels, shift):
        features = PROTOTYPES[labels] + 0.5 * torch.randn(len(labels), WIDTH) + shift
        return torch.stack([features, (features @ PROTOTYPES.T).softmax(1) @ PROTOTYPES], dim=1)

    source, seen = readings(torch.arange(700) % CLASSES, 0).mean(0), readings(labels, shift)
    offset = Offset(torch.zeros(2, WIDTH)).after(seen - source)
    errors = [((seen[:, 0] - bias) @ PROTOTYPES.T).argmax(1) != labels for bias in (0, offset.bias())]
    return *(float(error.float().mean()) for error in errors), offset


def test_a_shift_that_favours_one_class_is_undone():
    before, after, offset = error_after(
        torch.randint(CLASSES, (300,)), 4 * torch.eye(WIDTH)[0] + torch.eye(WIDTH)[-1] * 20
    )
    assert before > 0.7 and after < 0.02 and not offset.lopsided()


@pytest.mark.parametrize("distance", [0, 5])
def test_a_true_run_of_one_class_is_left(distance):
    before, after, offset = error_after(torch.zeros(300, dtype=torch.long), distance * torch.eye(WIDTH)[-1])
    assert after <= before + 0.01 < 0.02 and offset.lopsided()


def test_a_bias_is_still_one_when_learning_has_removed_the_rest_of_the_shift():
    *_, offset = error_after(torch.randint(CLASSES, (300,)), 4 * torch.eye(WIDTH)[0] + torch.eye(WIDTH)[-1] * 20)
    rest_gone = offset.mean * (torch.arange(WIDTH) < CLASSES)
    later = offset.after(rest_gone.expand(500, -1, -1))
    assert not later.lopsided() and later.bias()[0] > 3.5
    assert Offset(torch.zeros(2, WIDTH)).after(rest_gone.expand(500, -1, -1)).lopsided()


@pytest.mark.parametrize("kind", ["vit", "distilled", "resnet", "plain"])
def test_the_head_reads_its_input_less_the_shrunk_mean_of_earlier_ones(kind, monkeypatch):
    monkeypatch.setattr("hf_swiftta.experts.head.ACCIDENT", 1e6)
    idle = {"test_share": 1e-9} if kind in ("resnet", "plain") else {"equaliser": False, "images_per_step": 10**6}
    model, twin, inputs = calibrated(kind, router="single", cfa="off", guard=False, **idle), base(kind).eval(), {}
    heads = [module for module in twin.modules() if isinstance(module, torch.nn.Linear) and module.out_features == 10]
    for head in heads:
        head.register_forward_pre_hook(lambda module, given: inputs.setdefault(module, []).append(given[0].detach()))
    for pixels in (clean(100), tinted(20), tinted(3, 1)):
        twin(pixels)
    model(tinted(20))
    expected = [
        head(new - (away.mean(0) - home.mean(0)) * 20 / (20 + PRIOR_SCENES))
        for head, (home, away, new) in [(head, tuple(inputs[head])) for head in heads]
    ]
    torch.testing.assert_close(model(tinted(3, 1)).frame_logits, sum(expected) / len(heads), atol=1e-4, rtol=1e-4)


def test_a_segmenter_refuses_it():
    with pytest.raises(ValueError, match="recentre"):
        SwiTTAWrapper(base("segformer"), SwiTTAConfig(recentre=True))


@pytest.mark.parametrize("few", [True, False])
def test_among_many_classes_a_dark_domain_takes_no_gradient(few, monkeypatch):
    monkeypatch.setattr(depth, "FEW_CLASSES", 10 if few else 9)
    model = calibrated(cfa="off")
    for seed in range(4):
        ids = model(torch.cat([0.08 * (clean(12, 5 + seed) + 1) - 1, noisy(12, seed)])).expert_ids
    steps = {expert.id: expert.steps for expert in model.experts}
    assert (steps[int(ids[0])] > 0) == few and steps[int(ids[-1])] > 0


def test_a_cnn_that_copes_keeps_to_its_early_statistics():
    changed = []
    for score in (1.0, 0.01):
        model = calibrated("resnet", cfa="off", recentre=False)
        model._server.keeper.commit(
            lambda state, s=score: replace(state, calibration=replace(state.calibration, score=s))
        )
        model(noisy(16)), model(noisy(16, 1))
        exported, own = model.export_expert(1).state_dict(), model.model.state_dict()
        changed.append([not torch.allclose(exported[key], own[key]) for key in own if key.endswith("running_mean")])
    assert all(changed[0]) and changed[1][0] and not changed[1][-1]
