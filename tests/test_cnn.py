"""BatchNorm experts."""

import pytest
import torch
from tiny import base, calibrated, clean, logits_of, mixed, noisy, pictures, tinted
from torch import nn

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper
from hf_swiftta.experts.balanced import Balanced
from hf_swiftta.experts.batch_norm import CLEAN_PRIOR_IMAGES, PRIOR_IMAGES


def dense(images, labels, classes, rate, common):
    """Balanced BN with a row a class."""
    rows = torch.zeros(classes, images.shape[1])
    for image, label in zip(images, labels, strict=True):
        move = rate * (image - rows[label])
        rows += common * move / classes
        rows[label] += (1 - common) * move
    return rows.mean(0)


@pytest.mark.parametrize(("rate", "common"), [(0.01, 0.0), (0.05, 0.1), (0.5, 0.5)])
@pytest.mark.parametrize("run", [1, 20])
def test_the_compact_form_against_the_dense_one(rate, common, run):
    labels = torch.randint(100, (1000 // run,)).repeat_interleave(run).tolist()
    images = 1 + 0.5 * torch.randn(100, 64)[labels] + 0.5 * torch.randn(1000, 64)
    expected = dense(images, labels, 100, rate, common)
    full, compact = (Balanced.start(64, 100, slots).after(images, labels, rate, common) for slots in (100, 8))
    torch.testing.assert_close(full.total / 100, expected, atol=1e-5, rtol=1e-4)
    assert (compact.total / 100 - expected).norm() < 0.08 * expected.norm()


def test_a_long_run_of_one_class_does_not_outweigh_the_others():
    labels = [*range(10)] * 20 + [0] * 2000
    statistics = Balanced.start(10, 10, 10).after(torch.eye(10)[labels], labels, 0.25, 0.0, momentum=0.98)
    assert (statistics.total / statistics.mass(0.0)).max() < 0.15


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_an_expert_normalises_by_the_mixture_of_earlier_images(preset):
    fields = {"router": "single", "cfa": "off", "class_rate": 0.5, "common_share": 0.0}
    fields |= {"exposure": False, "recentre": False}
    model, twin, x = calibrated("resnet", preset, **fields), base("resnet").eval(), tinted(1)
    model.calibrate(2 * clean(112))  # unlike the running statistics
    norms, inputs = [module for module in twin.modules() if isinstance(module, nn.BatchNorm2d)], {}
    for norm in norms:
        norm.register_forward_pre_hook(lambda module, arguments: inputs.update({module: arguments[0].detach()}))

    def mixture(first, hidden, share):
        variance, mean = torch.var_mean(hidden, (0, 2, 3), correction=0)
        between = share * (1 - share) * (mean - first[0]).square()
        return first[0].lerp(mean, share), first[1].lerp(variance, share) + between

    twin(2 * clean(112))
    trust = 0 if preset == "paper" else 112 / (112 + CLEAN_PRIOR_IMAGES)
    homes = {norm: mixture((norm.running_mean, norm.running_var), inputs[norm], trust) for norm in norms}
    torch.testing.assert_close(model(x).logits, logits_of(twin, x))
    share = 0.5 / 10 if preset == "paper" else model.swiftta_config.test_share / (1 + PRIOR_IMAGES)
    for norm, home in homes.items():
        away = mixture(home, inputs[norm], share)
        mean, variance, home_mean, home_variance = (values[:, None, None] for values in (*away, *home))
        scale = ((home_variance + norm.eps) / (variance + norm.eps)).sqrt()
        norm.register_forward_pre_hook(lambda _, hidden, a=scale, b=home_mean - mean * scale: a * hidden[0] + b)
    torch.testing.assert_close(model(noisy(3)).logits, logits_of(twin, noisy(3)), atol=1e-4, rtol=1e-4)


def test_no_backward_pass_and_one_image_at_a_time(monkeypatch):
    monkeypatch.delattr(torch.autograd, "grad")
    model = calibrated("plain")
    routes = [int(model(image[None]).expert_ids) for image in mixed(90)]
    assert len(set(routes[-3:])) == 3 and routes[-1] == 0


@pytest.mark.parametrize("config", [SwiTTAConfig.paper(), SwiTTAConfig(router="single")])
def test_some_routers_need_no_calibration(config, tmp_path):
    model = SwiTTAWrapper(base("plain"), config)
    model(tinted(20))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Build that module.*base_model="):
        SwiTTAWrapper.from_pretrained(tmp_path)
    loaded = SwiTTAWrapper.from_pretrained(tmp_path, base_model=base("plain"))
    assert model.experts and torch.equal(loaded(tinted(4, 1)).logits, model(tinted(4, 1)).logits)
    assert not SwiTTAWrapper(base("plain")).is_calibrated


class Activated(nn.BatchNorm2d):
    """As timm's BatchNormAct2d is."""

    def forward(self, hidden):
        return super().forward(hidden).relu()


def test_a_norm_with_an_activation_inside():
    fused = base("plain")
    fused[1].__class__ = Activated
    first, second = (SwiTTAWrapper(net, SwiTTAConfig(router="single")) for net in (fused, base("plain")))
    for seed in range(3):
        torch.testing.assert_close(first(tinted(8, seed)).logits, second(tinted(8, seed)).logits, atol=1e-4, rtol=1e-4)


def test_what_does_not_suit_a_cnn_is_refused():
    with pytest.raises(ValueError, match="take no gradient. Leave prompts unset"):
        SwiTTAWrapper(base("plain"), SwiTTAConfig(prompts=2))
    with pytest.raises(ValueError, match=r"cannot take pixel_values of shape \(1, 3, 2, 2\)"):
        calibrated("plain")(clean(1, size=(2, 2)))


@pytest.mark.download
def test_a_timm_model(tmp_path):
    pytest.importorskip("timm", reason="timm is not installed")
    model = SwiTTAWrapper.from_pretrained("timm/resnet18.a1_in1k", router="single")
    images = pictures(tinted(8))
    model.predict(images)
    model.save_pretrained(tmp_path)
    loaded, x = SwiTTAWrapper.from_pretrained(tmp_path), tinted(2, size=(224, 224))
    assert loaded.predict(images) == model.predict(images)
    exported = logits_of(model.export_expert(1), x)
    torch.testing.assert_close(exported, model(x).frame_logits, atol=1e-4, rtol=0)
    assert (exported - logits_of(model.model, x)).abs().max() > 0.1
