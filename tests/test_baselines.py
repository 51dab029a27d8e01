"""Each baseline against its defining equations, written out naively."""

import copy
import math

import numpy as np
import pytest
import torch
from tiny import base, calibrated, clean, logits_of, mixed, noisy, tinted
from torch.distributions import Categorical

from benchmark.methods import TUNED, resolved, roid
from benchmark.methods.bn import BatchStatistics
from benchmark.methods.cotta import SCALES, CoTTA
from benchmark.methods.dpcore import DPCore
from benchmark.methods.lame import LAME
from benchmark.methods.sar import SAR
from benchmark.methods.tent import Tent


def confident_vit():
    model = base().eval()
    model.classifier.weight.data *= 6
    return model


def norms(model, kind=torch.nn.LayerNorm):
    return [value for module in model.modules() if isinstance(module, kind) for value in module.parameters()]


def assert_moved_to(model, expected, start):
    flat = torch.nn.utils.parameters_to_vector
    assert (flat(expected) - flat(start)).abs().max() > 1e-3
    torch.testing.assert_close(flat(norms(model)), flat(expected), atol=2e-5, rtol=0)


def test_sar_steps_from_where_it_stood_by_the_gradient_at_the_worst_nearby_point():
    model, twin, x = confident_vit(), confident_vit(), mixed(24)
    start, limit = [value.detach().clone() for value in norms(twin)], 0.4 * math.log(10)
    trained = norms(twin)[:12]  # three blocks of the four
    first = Categorical(logits=twin(x).logits).entropy()
    assert 3 < (first < limit).sum() < 21
    ascent = torch.autograd.grad(first[first < limit].mean(), trained)
    for value, slope in zip(trained, ascent, strict=True):
        value.data += 0.05 * slope / torch.cat(ascent).norm()
    second = Categorical(logits=twin(x).logits).entropy()
    descent = torch.autograd.grad(second[(first < limit) & (second < limit)].mean(), trained)

    torch.testing.assert_close(SAR(model, 0.1, reset_below=0.0)(x), logits_of(confident_vit(), x))
    assert_moved_to(model, [*(v - 0.1 * g for v, g in zip(start, descent, strict=False)), *start[12:]], start)
    SAR(collapsed := confident_vit(), 0.1, reset_below=5.0)(x)
    assert all(map(torch.equal, norms(collapsed), start))


def test_roid_weighs_its_losses_returns_to_the_source_and_corrects_by_the_prior(monkeypatch):
    monkeypatch.setattr(roid, "augment", lambda pixels, _: pixels.flip(3))
    model, twin, x = confident_vit(), confident_vit(), mixed(12)
    logits = twin(x).logits
    p, q = logits.softmax(1), twin(x.flip(3)).logits.softmax(1)
    diversity = 1 - p.detach().sum(1) / (10**0.5 * p.detach().norm(dim=1))  # against a uniform tendency
    certainty = -Categorical(p.detach()).entropy()
    diversity, certainty = ((v - v.min()) / (v.max() - v.min()) for v in (diversity, certainty))
    loss = 0
    for i in (i for i in range(12) if diversity[i] >= diversity.mean()):
        clipped = p[i].clamp(max=0.99)
        ratio = -(clipped * (clipped / (1 - clipped) + 1e-5).log()).sum()
        symmetric = -(p[i] @ q[i].log() + q[i] @ p[i].log()) / 2
        loss = loss + (3 * diversity[i] * certainty[i]).exp() * (ratio + symmetric) / 12
    start, slopes = norms(twin), torch.autograd.grad(loss, norms(twin))

    method = roid.ROID(model, 0, 0.01, source_momentum=0.9)
    prior = p.mean(0).detach()
    smoothing = max(1 / 12, 1 / 10) / prior.max()
    torch.testing.assert_close(method(x), logits.detach() * (prior + smoothing) / (1 + 10 * smoothing))
    assert_moved_to(model, [0.9 * (v - 0.01 * g) + 0.1 * v for v, g in zip(start, slopes, strict=True)], start)
    torch.testing.assert_close(method.tendency, 0.9 * 0.1 + 0.1 * prior)


def test_lame_reaches_the_fixed_point_of_its_update():
    logits, features = torch.randn(12, 5), torch.randn(12, 7)
    result, unit = LAME(neighbours=2)(logits, features).exp().numpy(), torch.nn.functional.normalize(features).numpy()
    for i in range(12):
        nearest = sorted((j for j in range(12) if j != i), key=lambda j: np.linalg.norm(unit[i] - unit[j]))[:2]
        expected = logits[i].softmax(0).numpy() * np.exp(result[nearest].sum(0))
        assert result[i] == pytest.approx(expected / expected.sum(), abs=1e-4)
    assert np.abs(result - logits.softmax(1).numpy()).max() > 0.05
    torch.testing.assert_close(LAME()(logits[:1], features[:1]), logits[:1].log_softmax(1))


def test_bn_and_tent_normalise_a_cnn_by_the_batch_as_training_does():
    x, twin = noisy(8), base("resnet").train()
    logits = twin(x).logits
    torch.testing.assert_close(BatchStatistics(base("resnet"))(x), logits.detach())
    torch.testing.assert_close(Tent(model := base("resnet"), 0.5)(x), logits.detach())
    slopes = torch.autograd.grad(Categorical(logits=logits).entropy().mean(), norms(twin, torch.nn.BatchNorm2d))
    for after, before, slope in zip(*(norms(m, torch.nn.BatchNorm2d) for m in (model, twin)), slopes, strict=True):
        torch.testing.assert_close(after, before - 0.5 * slope)
    with pytest.raises(ValueError, match="needs BatchNorm2d"):
        BatchStatistics(base())


def test_tent_takes_one_adam_step_on_the_norms_entropy():
    model, twin, x = base("segformer"), base("segformer").eval(), noisy(2)
    logits = twin(x).logits
    torch.distributions.Categorical(logits=logits.movedim(1, -1)).entropy().mean().backward()
    torch.testing.assert_close(Tent(model, 0.01, adam=True, batch_statistics=False)(x), logits.detach())
    for (name, after), before in zip(model.named_parameters(), twin.parameters(), strict=True):
        is_norm = isinstance(model.get_submodule(name.rpartition(".")[0]), (torch.nn.LayerNorm, torch.nn.BatchNorm2d))
        expected = before - is_norm * 0.01 * before.grad / (before.grad.abs() + 1e-8)
        torch.testing.assert_close(after, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("centile", [0.0, 0.5])
def test_cotta_gates_each_pixel_and_learns_from_hard_labels(centile):
    source, x = base("segformer").eval(), noisy(1, size=(64, 64))
    own = source(x).logits.softmax(1)
    confidence = float(own.detach().amax(1).quantile(centile)) if centile else 0.0
    method = CoTTA(copy.deepcopy(source), 0, 0.01, teacher_momentum=0.9, restore=0.0, confidence=confidence)
    resized = torch.nn.functional.interpolate
    views = [resized(x, scale_factor=scale, mode="bilinear") for scale in SCALES]
    logits = [*(source(v).logits for v in views), *(source(v.flip(3)).logits.flip(3) for v in views)]
    averaged = sum(resized(values, (16, 16), mode="bilinear").softmax(1) for values in logits) / 14
    expected = torch.where(own.amax(1, keepdim=True) > confidence, own, averaged)
    torch.testing.assert_close(method(x).exp(), expected)

    flat = torch.nn.utils.parameters_to_vector
    start, student, teacher = (flat(m.parameters()).detach() for m in (source, method.student, method.teacher))
    slopes = torch.autograd.grad(-own.gather(1, expected.argmax(1, keepdim=True)).log().mean(), source.parameters())
    clear = (slope := torch.cat([part.flatten() for part in slopes])).abs() > 1e-5
    assert clear.float().mean() > 0.3
    torch.testing.assert_close((start - student)[clear], 0.01 * slope.sign()[clear], atol=1e-4, rtol=0)
    torch.testing.assert_close(teacher, 0.9 * start + 0.1 * student)
    restoring = CoTTA(copy.deepcopy(source), 0, 0.01, restore=0.3, confidence=confidence)
    restoring(x)
    restored = flat(restoring.student.parameters()) == start
    assert float(restored[student != start].float().mean()) == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("build", [Tent, SAR, lambda model, **more: roid.ROID(model, 0, **more)])
def test_baselines_train_norms_of_every_kind_by_any_of_unittas_optimisers(build):
    nn = torch.nn
    layers = [nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.Flatten(), nn.LayerNorm(4), nn.RMSNorm(4)]
    method = build(nn.Sequential(nn.Conv2d(3, 4, 32), *layers), nesterov=True)
    every = [id(value) for layer in layers for value in layer.parameters()]
    assert list(map(id, method.parameters)) == every[: 6 if build is SAR else 7] and layers[0].running_mean is None
    assert method.optimizer.defaults["nesterov"] and type(build(base(), adam=True).optimizer) is torch.optim.Adam
    with pytest.raises(ValueError, match="has none"):
        build(nn.Linear(2, 2))


def test_a_tuned_setting_holds_only_at_the_batch_size_of_its_search():
    at = [resolved("sar", {}, calibrated(), size)["learning_rate"] for size in (16, 64)]
    assert at == [TUNED["classifier", 16]["sar"]["learning_rate"], 1e-3] and at[0] != at[1]


@pytest.mark.parametrize("ratio", [0.0, 100.0])
def test_dpcore_learns_a_new_prompt_or_shares_one_step_among_the_old(ratio):
    twin, method = base().eval(), DPCore(base(), 0, prompts=2, steps=2, ratio=0.0)

    def seen(x, prompt):
        hidden = torch.cat([twin.vit.embeddings(x), prompt.expand(len(x), -1, -1)], dim=1)
        for block in twin.vit.layers:
            hidden = block(hidden)
        token = twin.vit.layernorm(hidden)[:, 0]
        return twin.classifier(token), torch.stack([token.mean(0), token.std(0)])

    def learnt(x, prompt, steps):
        optimizer = torch.optim.AdamW([prompt := prompt.clone().requires_grad_()], 0.1)
        for _ in range(steps):
            logits, (mean, deviation) = seen(x, prompt)
            optimizer.zero_grad()
            ((mean - source[0]).norm() + (deviation - source[1]).norm()).backward()
            optimizer.step()
        return logits.detach(), prompt.detach()

    method.calibrate(clean(32).split(16))
    source, none = seen(clean(32), method.first[:0])[1].detach(), method.first[:0]
    method(noisy(8)), method(tinted(8))
    keys, prompts, x, method.ratio = method.keys, method.prompts, mixed(8), ratio
    own = seen(x, none)[1].detach()
    weights = torch.stack([-(own - key).norm(dim=1).sum() / 3 for key in keys]).softmax(0)[:, None, None]
    logits, prompt = learnt(x, (weights * prompts).sum(0), 1) if ratio else learnt(x, method.first, 2)
    torch.testing.assert_close(method(x), logits, atol=1e-4, rtol=0)
    for now, old, new in ((method.prompts, prompts, prompt), (method.keys, keys, own)):
        expected = old + 0.999 * weights * (new - old) if ratio else torch.cat([old, new[None]])
        torch.testing.assert_close(now, expected, atol=2e-3, rtol=0)
    with pytest.raises(ValueError, match="ViT or a DeiT"):
        DPCore(base("resnet"), 0)
