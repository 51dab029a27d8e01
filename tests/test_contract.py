"""One contract for every model. `recipes/architectures.py` holds the rest of transformers' to it."""

import nets
import pytest
import torch
import transformers
from tiny import recipe
from torch import nn

from benchmark.studies import contract
from benchmark.studies.miniatures import as_if_trained, miniature
from hf_swiftta.experts import gradient

#: What each one's experts hold.
TRANSFORMERS = {
    "SwinForImageClassification": "deltas",
    "Dinov2ForImageClassification": "deltas",
    "ConvNextForImageClassification": "deltas",
    "CLIPForImageClassification": "deltas",
    "SiglipForImageClassification": "deltas",
    "HieraForImageClassification": "deltas",
    "BitForImageClassification": "deltas",  # GroupNorm, with an activation inside
    "PoolFormerForImageClassification": "deltas",
    "ViTForImageClassification": "deltas",
    "UperNetForSemanticSegmentation": "deltas",
    "SegformerForSemanticSegmentation": "deltas",
    "MobileViTForImageClassification": "statistics",
    "MobileViTV2ForSemanticSegmentation": "statistics",
    "LevitForImageClassificationWithTeacher": "statistics",
    "ResNetForImageClassification": "statistics",
    "DetrForObjectDetection": "statistics",
    "DeformableDetrForObjectDetection": "statistics",
    "RTDetrForObjectDetection": "statistics",
    "YolosForObjectDetection": "deltas",
}


def clip():
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.CLIPVisionConfig(image_size=32, patch_size=8, projection_dim=16, **shape)
    return nets.ZeroShot(transformers.CLIPVisionModelWithProjection(config))


PLAIN = {
    "GroupNorm": (lambda: nets.convolutional(lambda width: nn.GroupNorm(4, width)), "deltas"),
    "a channels-first norm": (lambda: nets.convolutional(nets.ChannelsFirstNorm), "deltas"),
    "RMSNorm": (lambda: nets.Tokens(nn.RMSNorm), "deltas"),
    "RMSNorm with an offset": (lambda: nets.Tokens(nets.OffsetNorm), "deltas"),
    "windows": (nets.Windows, "deltas"),
    "zero-shot CLIP": (clip, "deltas"),
    "SyncBatchNorm": (lambda: nets.convolutional(nn.SyncBatchNorm), "statistics"),
    "binary": (lambda: nets.Then(nets.convolutional(nn.BatchNorm2d, 1), torch.squeeze), "statistics"),
}


@pytest.mark.parametrize("architecture", TRANSFORMERS)
def test_an_architecture_of_transformers(architecture):
    model, side = miniature(architecture)
    found = contract.check(as_if_trained(model, side), side)
    assert found.experts == TRANSFORMERS[architecture]
    assert found.task.partition("-")[2].title() in architecture


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_module(name):
    build, experts = PLAIN[name]
    assert contract.check(as_if_trained(build(), 32), 32, input_size=(32, 32)).experts == experts


@pytest.mark.parametrize(
    ("name", "arguments", "experts"),
    [
        ("test_vit", {"img_size": 64}, "deltas"),
        ("test_convnext", {"ls_init_value": 0.5}, "deltas"),
        ("test_efficientnet_gn", {}, "deltas"),
        ("test_efficientnet", {}, "statistics"),
    ],
)
def test_a_model_of_timm(name, arguments, experts):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    assert contract.check(as_if_trained(timm.create_model(name, num_classes=5, **arguments), 64), 64).experts == experts


def test_a_frozen_batch_norm_adapts_as_the_one_that_it_was_made_from():
    usual = as_if_trained(nets.convolutional(nn.BatchNorm2d), 32)
    frozen = nets.convolutional(nets.FrozenNorm)
    frozen.load_state_dict(usual.state_dict(), strict=False)
    first, second = (contract.check(model, 32, input_size=(32, 32)) for model in (usual, frozen))
    assert second == (*first[:3], pytest.approx(first.gap, rel=1e-3))


def test_the_contract_fails_for_an_expert_that_learns_nothing(monkeypatch):
    monkeypatch.setattr(gradient, "step_size", lambda *_: 0.0)
    with pytest.raises(contract.Broken, match="with its norms left alone"):
        contract.check(as_if_trained(PLAIN["GroupNorm"][0](), 32), 32)


def test_the_table_says_what_works_and_why_not(capsys):
    recipe("architectures.py", "--only", "RegNetForImageClassification", "ImageGPTForImageClassification")
    _, _, works, fails, _, total, *_ = capsys.readouterr().out.splitlines()
    assert "| yes " in works and "| no " in fails and "not supported" in fails and total == "1 of 2 work: 50%."
