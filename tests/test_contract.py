"""One contract for every model. `recipes/architectures.py` holds the rest of transformers' to it."""

import nets
import pytest
import torch
import transformers
from tiny import recipe
from torch import nn

from benchmark.studies import contract
from benchmark.studies.miniatures import as_if_trained, miniature
from hf_swiftta.corrections import CORRECTIONS
from hf_swiftta.corrections.norm_statistics import NormStatistics

#: Whether the norms that are adapted in each are BatchNorms.
TRANSFORMERS = {
    "SwinForImageClassification": False,
    "Dinov2ForImageClassification": False,
    "ConvNextForImageClassification": False,
    "CLIPForImageClassification": False,
    "SiglipForImageClassification": False,
    "HieraForImageClassification": False,
    "BitForImageClassification": False,  # GroupNorm, with an activation inside
    "PoolFormerForImageClassification": False,
    "ViTForImageClassification": False,
    "UperNetForSemanticSegmentation": False,
    "SegformerForSemanticSegmentation": False,
    "MobileViTForImageClassification": True,
    "MobileViTV2ForSemanticSegmentation": True,
    "LevitForImageClassificationWithTeacher": True,
    "ResNetForImageClassification": True,
    "DetrForObjectDetection": True,
    "DeformableDetrForObjectDetection": True,
    "RTDetrForObjectDetection": True,
    "YolosForObjectDetection": False,
}


def clip():
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.CLIPVisionConfig(image_size=32, patch_size=8, projection_dim=16, **shape)
    return nets.ZeroShot(transformers.CLIPVisionModelWithProjection(config))


PLAIN = {
    "GroupNorm": (lambda: nets.convolutional(lambda width: nn.GroupNorm(4, width)), False),
    "a channels-first norm": (lambda: nets.convolutional(nets.ChannelsFirstNorm), False),
    "RMSNorm": (lambda: nets.Tokens(nn.RMSNorm), False),
    "RMSNorm with an offset": (lambda: nets.Tokens(nets.OffsetNorm), False),
    "windows": (nets.Windows, False),
    "zero-shot CLIP": (clip, False),
    "SyncBatchNorm": (lambda: nets.convolutional(nn.SyncBatchNorm), True),
    "binary": (lambda: nets.Then(nets.convolutional(nn.BatchNorm2d, 1), torch.squeeze), True),
}


@pytest.mark.parametrize("architecture", TRANSFORMERS)
def test_an_architecture_of_transformers(architecture):
    model, side = miniature(architecture)
    found = contract.check(as_if_trained(model, side), side)
    assert found.batch_norms == TRANSFORMERS[architecture]
    assert found.task.partition("-")[2].title() in architecture


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_module(name):
    build, batch_norms = PLAIN[name]
    assert contract.check(as_if_trained(build(), 32), 32, input_size=(32, 32)).batch_norms == batch_norms


@pytest.mark.parametrize(
    ("name", "arguments", "batch_norms"),
    [
        ("test_vit", {"img_size": 64}, False),
        ("test_convnext", {"ls_init_value": 0.5}, False),
        ("test_efficientnet_gn", {}, False),
        ("test_efficientnet", {}, True),
    ],
)
def test_a_model_of_timm(name, arguments, batch_norms):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    assert (
        contract.check(as_if_trained(timm.create_model(name, num_classes=5, **arguments), 64), 64).batch_norms
        == batch_norms
    )


def test_a_frozen_batch_norm_adapts_as_the_one_that_it_was_made_from():
    usual = as_if_trained(nets.convolutional(nn.BatchNorm2d), 32)
    frozen = nets.convolutional(nets.FrozenNorm)
    frozen.load_state_dict(usual.state_dict(), strict=False)
    first, second = (contract.check(model, 32, input_size=(32, 32)) for model in (usual, frozen))
    assert second == (*first[:-1], pytest.approx(first.gap, rel=1e-3))


@pytest.mark.parametrize("name", ["GroupNorm", "RMSNorm with an offset"])
def test_gradients_alone_fulfil_it(name):
    fields = {"layer_norms": True, "norm_statistics": False, "recentre": False, "equaliser": False}
    fields |= {"entropy_weight": 0.0, "class_term": False, "learning_rate": 0.005, "images_per_step": 8}
    found = contract.check(as_if_trained(PLAIN[name][0](), 32), 32, input_size=(32, 32), **fields)
    assert "norm_deltas" in found.corrections and "norm_statistics" not in found.corrections


def test_the_contract_fails_for_an_expert_that_learns_nothing(monkeypatch):
    for correction in CORRECTIONS:
        monkeypatch.setattr(correction, "update", lambda self, source, state, update: state)
    with pytest.raises(contract.Broken, match="changes nothing"):
        contract.check(as_if_trained(PLAIN["GroupNorm"][0](), 32), 32)


def test_the_contract_fails_for_an_expert_that_learns_the_wrong_way(monkeypatch):
    moments = NormStatistics.moments
    monkeypatch.setattr(NormStatistics, "moments", lambda *given: -moments(*given))
    with pytest.raises(contract.Broken, match=r"leaves 1\.\d+ of the gap"):
        contract.check(as_if_trained(PLAIN["GroupNorm"][0](), 32), 32)


def test_the_table_says_what_works_and_why_not(capsys):
    recipe("architectures.py", "--only", "RegNetForImageClassification", "ImageGPTForImageClassification")
    _, _, works, fails, _, total, *_ = capsys.readouterr().out.splitlines()
    assert "| yes " in works and "| no " in fails and "not supported" in fails and total == "1 of 2 work: 50%."
