"""Configs load as editors save them, and from a cache that knows nothing of the files that a repository lacks."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from tiny import base, clean, noisy, pictures, processor, saved_base

from hf_swiftta import SwiTTAWrapper

PLACES = {
    "config.json": "base",
    "preprocessor_config.json": "base",
    "processor_config.json": "nested",
    "adapter_config.json": "adapter",
    "swiftta_config.json": "bank",
}
COMMIT = "a" * 40


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, network = tmp_path_factory.mktemp("saved"), base(labels=3)
    network.config.id2label = dict(enumerate(["café", "thé", "eau"]))
    for name in ("base", "nested"):
        network.save_pretrained(root / name)
    processor().save_pretrained(root / "base")
    nested = {"image_processor": json.loads(processor().to_json_string())}
    (root / "nested" / "processor_config.json").write_text(json.dumps(nested))
    model = SwiTTAWrapper.from_pretrained(root / "base")
    model.calibrate(clean(16))
    model(noisy(20))
    model.save_pretrained(root / "bank", resume_state=True)
    return root


@pytest.fixture
def copy_of(saved, tmp_path):
    def copy(place):
        if place == "adapter" and not (saved / place).exists():
            peft = pytest.importorskip("peft", reason="peft is not installed")
            network = transformers.ViTForImageClassification.from_pretrained(saved / "base")
            lora = peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj", "v_proj"])
            peft.get_peft_model(network, lora).save_pretrained(saved / place)
        return shutil.copytree(saved / place, tmp_path / place)

    return copy


def answers(name, **arguments):
    model = SwiTTAWrapper.from_pretrained(name, mode="disabled", **arguments)
    return [[vars(own) for own in result.top_k] for result in model.predict(pictures(noisy(2)))], model.experts


def rewrite(path, changes, encoding="utf-8"):
    content = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding, newline="\r\n")


@pytest.mark.parametrize("name", PLACES)
def test_a_config_as_windows_saves_it_equals_a_clean_one(copy_of, name):
    expected = answers(folder := copy_of(PLACES[name]))
    for encoding in ("utf-8-sig", "utf-16"):
        rewrite(folder / name, {}, encoding)
        assert answers(folder) == expected


def test_an_adapter_beside_its_base_may_have_a_byte_order_mark(copy_of, saved):
    expected = answers(folder := copy_of("adapter"))
    shutil.copytree(saved / "base", folder, dirs_exist_ok=True)
    rewrite(folder / "adapter_config.json", {}, "utf-8-sig")
    assert answers(folder) == expected


def test_a_processor_that_names_no_type_gets_its_models(copy_of):
    expected = answers(folder := copy_of("base"))
    rewrite(folder / "config.json", {}, "utf-8-sig")
    rewrite(folder / "preprocessor_config.json", {"image_processor_type": None})
    assert answers(folder) == expected


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("preprocessor_config.json", {"size": {"height": 32.0, "width": "32"}, "image_std": ["0.5"] * 3}),
        ("preprocessor_config.json", {"do_center_crop": "false", "crop_size": 8, "resample": 2.0}),
        ("adapter_config.json", {"r": 8.0, "lora_alpha": "8", "use_rslora": "false"}),
    ],
)
def test_numbers_and_switches_may_be_text(copy_of, name, changes):
    expected = answers(folder := copy_of(PLACES[name]))
    rewrite(folder / name, changes)
    assert answers(folder) == expected


@pytest.mark.parametrize("name", PLACES)
def test_what_is_not_json_is_refused_by_name(copy_of, name):
    path = copy_of(PLACES[name]) / name
    for content in (b"", b"[]", b'// mine\n{"a": 1}', b'{"a": 1,}', b'{"a": "caf\xe9"}', b'{"a": 1, "a": 2}'):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=name):
            answers(path.parent)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("config.json", {"hidden_act": "GELU"}, "hidden_act is 'GELU'"),
        ("config.json", {"hidden_size": "32"}, "hidden_size"),
        ("config.json", {"architectures": "ViTForImageClassification"}, "architectures has"),
        ("config.json", {"id2label": {"0": None, "1": "b", "2": "c"}}, "id2label has None"),
        ("config.json", {"id2label": {"1": "a", "2": "b", "3": "c"}}, "lacks the id 0"),
        ("preprocessor_config.json", {"image_mean": [0.5, "n/a", 0.5]}, "image_mean has 'n/a'"),
        ("preprocessor_config.json", {"size": {"hieght": 32}}, "hieght"),
        ("adapter_config.json", {"peft_type": "lora."}, "no peft_type 'lora.'"),
        ("adapter_config.json", {"lora_dropout": None}, "lora_dropout has None"),
        ("adapter_config.json", {"target_modules": ["Q_proj", "v_proj"]}, "does not fit.*q_proj"),
    ],
)
def test_a_bad_value_is_refused_by_name(copy_of, name, changes, message):
    rewrite(path := copy_of(PLACES[name]) / name, changes)
    with pytest.raises(ValueError, match=message) as caught:
        answers(path.parent)
    assert name in str(caught.value)


def test_too_few_class_names_are_warned_of(copy_of):
    rewrite(path := copy_of("base") / "config.json", {"id2label": {"0": "a", "1": "b"}})
    with pytest.warns(UserWarning, match="3 classes, but .* names 2"):
        answers(path.parent)


def cached(folder, cache):
    """As `hf download` leaves a repository: with its files, and no record of those that it lacks."""
    repository = cache / "models--org--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    return shutil.copytree(folder, repository / "snapshots" / COMMIT)


@pytest.fixture(params=["argument", "environment"])
def offline(request, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", request.param == "environment")
    return {"cache_dir": tmp_path / "cache", "local_files_only": request.param == "argument"}


@pytest.mark.parametrize("place", ["base", "nested", "adapter"])
def test_an_offline_load_needs_no_record_of_absent_files(copy_of, offline, place):
    cached(folder := copy_of(place), offline["cache_dir"])
    assert answers("org/model", **offline) == answers(folder)


def test_an_offline_model_may_have_pickled_weights_and_no_processor(tmp_path, offline):
    snapshot = cached(saved_base(tmp_path / "base"), offline["cache_dir"])
    for name in ("preprocessor_config.json", "model.safetensors"):
        (snapshot / name).unlink()
    with pytest.raises(OSError, match="offline mode"):
        SwiTTAWrapper.from_pretrained("org/model", **offline)
    torch.save(base().state_dict(), snapshot / "pytorch_model.bin")
    assert SwiTTAWrapper.from_pretrained("org/model", **offline).image_processor is None


def test_an_offline_bank_opens_without_its_resume_file(saved, offline):
    next(cached(saved / "bank", offline["cache_dir"]).glob("*resume*")).unlink()
    with pytest.warns(UserWarning, match="without its resume state"):
        assert answers("org/model", base_model=saved / "base", **offline)[0] == answers(saved / "bank")[0]
