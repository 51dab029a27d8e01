"""Base models load as people have them."""

import json
import os

import pytest
import torch
import transformers
from packaging.version import Version
from tiny import (
    HAS_SEGFORMER_PROCESSOR,
    ROOT,
    base,
    clean,
    needs_segformer_processor,
    noisy,
    pictures,
    processor,
    python,
    saved_base,
    saved_legacy,
)

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.hub.fingerprint import Fingerprint


@needs_segformer_processor
def test_pickled_weights_and_a_legacy_processor(tmp_path):
    model = SwiTTAWrapper.from_pretrained(saved_legacy(tmp_path / "base"))
    assert torch.equal(model.model(clean(1)).logits, SwiTTAWrapper(base("segformer")).model(clean(1)).logits)
    model.calibrate(pictures(clean(16)))
    model.predict(pictures(noisy(20)))
    model.save_pretrained(tmp_path / "bank")
    assert SwiTTAWrapper.from_pretrained(tmp_path / "bank").experts == model.experts != ()
    assert {path.suffix for path in (tmp_path / "bank").glob("[!.]*")} == {".json", ".md", ".safetensors"}


def test_weights_that_hold_code_are_refused_and_not_run(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Code()}, saved_legacy(tmp_path) / "pytorch_model.bin")
    with pytest.raises(ValueError, match="more than tensors"):
        SwiTTAWrapper.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("bank", [False, True])
def test_transformers_arguments_reach_the_base(tmp_path, bank):
    path = saved_base(tmp_path / "base")
    if bank:
        model = SwiTTAWrapper.from_pretrained(path)
        model.calibrate(clean(16))
        model.save_pretrained(path := tmp_path / "bank")
    arguments = {"attn_implementation": "eager", "torch_dtype": torch.bfloat16, "device_map": "cpu"}
    model = SwiTTAWrapper.from_pretrained(path, cfa="off", **arguments)
    assert (model.config._attn_implementation, model.dtype, model.swiftta_config.cfa) == (
        "eager",
        torch.bfloat16,
        "off",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device_map": {"vit": 0, "classifier": "cpu"}}, "sharded or offloaded.*cpu, cuda:0"),
        ({"device_map": {"vit": "cpu", "classifier": "disk"}}, "offloaded"),
        ({"offload_folder": "spill"}, "offload_folder"),
        ({"weights_only": False}, "would run code"),
        ({"learning_rat": 1}, "Did you mean learning_rate"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_read(arguments, message):
    with pytest.raises(ValueError, match=message):
        SwiTTAWrapper.from_pretrained("no/such/folder", **arguments)


def test_a_model_that_was_offloaded_by_hand_is_refused(tmp_path):
    spread = {"device_map": {"vit": "cpu", "classifier": "disk"}, "offload_folder": tmp_path / "spill"}
    model = transformers.ViTForImageClassification.from_pretrained(saved_base(tmp_path), **spread)
    with pytest.raises(ValueError, match="offloaded"):
        SwiTTAWrapper(model)


def test_the_fingerprint_makes_no_float64_on_the_weights_device():
    class OnMps(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            result = super().__torch_function__(function, types, arguments, keywords)
            assert getattr(result, "dtype", None) != torch.float64 if isinstance(result, torch.Tensor) else True
            return result.as_subclass(torch.Tensor) if function is torch.Tensor.cpu else result

    weights = [weight.as_subclass(OnMps) for weight in base().state_dict().values()]
    assert Fingerprint.of_weights(weights).matches(Fingerprint.of(base()))


def test_a_processor_in_processor_config(tmp_path):
    base().save_pretrained(tmp_path)
    nested = {"image_processor": json.loads(processor(side=48).to_json_string())}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    assert SwiTTAWrapper.from_pretrained(tmp_path).image_processor.size["height"] == 48


def test_a_missing_torchvision_is_not_damage(vit, tmp_path, monkeypatch):
    def needs_it(*_, **__):
        raise ImportError("This processor requires the Torchvision library")

    vit.save_pretrained(tmp_path)
    monkeypatch.setattr("transformers.models.auto.image_processing_auto.AutoImageProcessor.from_pretrained", needs_it)
    with pytest.raises(ValueError, match="needs torchvision") as caught:
        SwiTTAWrapper.from_pretrained(tmp_path, base_model=base())
    assert "damaged" not in str(caught.value)


def test_a_base_that_was_changed_after_loading(tmp_path):
    network = transformers.ViTForImageClassification.from_pretrained(saved_base(tmp_path / "base"))
    network.classifier.weight.data.neg_()
    model = SwiTTAWrapper(network)
    model.calibrate(clean(16))
    with pytest.warns(UserWarning, match="merged LoRA.*save the base too"):
        model.save_pretrained(tmp_path / "bank")
    with pytest.raises(ValueError, match="changed afterwards") as caught:
        SwiTTAWrapper.from_pretrained(tmp_path / "bank")
    assert str(tmp_path) not in str(caught.value).partition("base_model=")[2]
    model.model.save_pretrained(tmp_path / "merged")
    assert SwiTTAWrapper.from_pretrained(tmp_path / "bank", base_model=tmp_path / "merged").is_calibrated


@pytest.mark.skipif(HAS_SEGFORMER_PROCESSOR, reason="SegFormer's processor can be built here")
def test_a_segformer_says_so_where_its_processor_needs_torchvision(tmp_path):
    place = ROOT / "tests" / "stored" / "v2" / "segformer"
    with pytest.raises(ValueError, match="^The image processor of the bank .* needs torchvision"):
        SwiTTAWrapper.from_pretrained(place / "bank", base_model=place / "base")
    with pytest.raises(ValueError, match="needs torchvision"):
        SwiTTAWrapper.from_pretrained(saved_legacy(tmp_path))


WITHOUT_OPTIONAL_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["torchvision", "timm", "peft"]))
from tiny import ROOT, noisy, pictures
from hf_swiftta import SwiTTAWrapper

for kind in ("vit", "segformer", "resnet"):
    place = ROOT / "tests" / "stored" / "v2" / kind
    model = SwiTTAWrapper.from_pretrained(place / "bank", base_model=place / "base")
    assert len(model.predict(pictures(noisy(4)))) == 4
    model.save_pretrained(f"{sys.argv[1]}/{kind}")
"""


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.22"), reason="SegFormer needs torchvision")
def test_every_family_runs_without_torchvision_timm_and_peft(tmp_path):
    python("-c", WITHOUT_OPTIONAL_PACKAGES, tmp_path)
