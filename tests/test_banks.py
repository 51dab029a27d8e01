"""Banks on disk."""

import errno
import hashlib
import json
import os
import random
import shutil
import signal
import time

import pytest
import safetensors.torch
import torch
from tiny import OWN_PROCESSORS, ROOT, base, calibrated, mixed, noisy, saved_base, snapshot

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper
from hf_swiftta.hub import card, folder, manifest
from hf_swiftta.hub.fingerprint import Fingerprint
from hf_swiftta.hub.lineage import Lineage
from hf_swiftta.hub.migrations import FORMAT_VERSION


def load(path, kind="vit", **arguments):
    return SwiTTAWrapper.from_pretrained(path, base_model=base(kind), **arguments)


@pytest.fixture
def bank(learnt, tmp_path):
    learnt.save_pretrained(tmp_path / "bank")
    return tmp_path / "bank"


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("kind", ["vit", "distilled", "segformer", "resnet", "plain"])
def test_save_load_and_go_on_is_never_stopping(kind, preset, tmp_path):
    steady, resumed = (calibrated(kind, preset, max_experts=4) for _ in range(2))
    for seed in range(9):
        x, streams = mixed(7 + seed, seed), [str(index % 2) for index in range(7 + seed)]
        assert torch.equal(resumed(x, stream=streams).logits, steady(x, stream=streams).logits)
        resumed.save_pretrained(tmp_path)
        resumed = load(tmp_path, kind)
    assert snapshot(resumed) == snapshot(steady) and any(expert.steps for expert in steady.experts)
    assert len(list(tmp_path.glob("[!.]*"))) == 4


def test_without_resume_state_a_bank_serves_the_same_and_can_learn(learnt, bank):
    learnt.save_pretrained(bank, resume_state=False)
    loaded = load(bank)
    assert len(list(bank.glob("[!.]*"))) == 3 and loaded.experts == learnt.experts
    assert torch.equal(loaded(noisy(16, 9)).frame_logits, learnt(noisy(16, 9)).frame_logits)
    assert loaded.experts[0].steps == learnt.experts[0].steps and loaded(noisy(2)).logits.isfinite().all()


def test_a_bank_finds_its_base_and_its_dtype(tmp_path):
    model = SwiTTAWrapper.from_pretrained(saved_base(tmp_path / "base"), dtype=torch.bfloat16)
    model.calibrate(mixed(100))
    model.save_pretrained(tmp_path / "bank")
    assert snapshot(SwiTTAWrapper.from_pretrained(tmp_path / "bank")) == snapshot(model)
    assert str(tmp_path) not in (tmp_path / "bank" / "README.md").read_text()
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="is gone. Pass base_model="):
        SwiTTAWrapper.from_pretrained(tmp_path / "bank")
    assert SwiTTAWrapper.from_pretrained(
        tmp_path / "bank", base_model=tmp_path / "moved", dtype="float32"
    ).is_calibrated


def test_one_field_changes_and_the_rest_stay_as_saved(bank):
    config = load(bank, cfa="window").swiftta_config
    assert (config.cfa, config.images_per_step) == ("window", 8)
    assert load(bank, config=SwiTTAConfig(cfa="off")).swiftta_config.images_per_step == 16
    with pytest.raises(ValueError, match="learnt with prompts=0.*prompts=2"):
        load(bank, prompts=2)


def test_a_calibration_serves_either_preset(vit, tmp_path):
    vit.save_pretrained(tmp_path)
    assert snapshot(load(tmp_path, config=SwiTTAConfig.paper(images_per_step=8))) == snapshot(
        calibrated("vit", "paper")
    )


def test_the_wrong_base_is_refused(bank):
    tuned, scaled = base(), base()
    with torch.no_grad():
        tuned.classifier.weight += 0.01 * torch.randn(10, 32)
        scaled.vit.layernorm.weight *= 1.1
    for other in (base(seed=1), base("deit"), tuned, scaled):
        with pytest.raises(ValueError, match="another base model"):
            SwiTTAWrapper.from_pretrained(bank, base_model=other)


def test_the_fingerprint_survives_dtypes_and_module_names():
    original = Fingerprint.of(base())
    renamed = torch.nn.Sequential(*reversed(list(base().children())))
    assert all(Fingerprint.of(model).matches(original) for model in (base().half(), base().bfloat16(), renamed))


def edit_manifest(bank, change):
    listed = json.loads((bank / manifest.NAME).read_text())
    change(listed)
    (bank / manifest.NAME).write_text(json.dumps(listed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=3), "format version 3.*Upgrade"),
        (lambda m: m.pop("base"), "base: Field required"),
        (lambda m: m["config"].pop("cfa"), "no value for cfa"),
        (lambda m: m["config"].update(prompts=10**9), "prompts"),
        (lambda m: m["tensors"].update(name="../other.safetensors"), "tensors.name"),
        (lambda m: m["tensors"].update(bytes=2**40), "tensors.bytes"),
        (lambda m: m["experts"][1].update(id=1), "distinct"),
        (lambda m: m["experts"].pop(), "router.centroids"),
        (lambda m: m["layout"].reverse(), "layout"),
        (lambda m: m["image_processor"].update(size={"height": 10**6, "width": 10**6}), "image_processor.size"),
        (
            lambda m: m["image_processor"].update(image_processor_type="X", auto_map={"AutoImageProcessor": "x.X"}),
            "transformers' own",
        ),
    ],
)
def test_a_damaged_manifest(bank, change, message):
    edit_manifest(bank, change)
    with pytest.raises(ValueError, match=message):
        load(bank)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tensors", lambda t: t["experts.1.layer_norms"].fill_(torch.nan), "experts.1.layer_norms holds NaN"),
        ("tensors", lambda t: t.update({"experts.2.layer_norms": torch.zeros(2, 5)}), r"\(2, 5\), expected"),
        ("tensors", lambda t: t.pop("source.target.mean"), "source.target.mean is missing"),
        ("tensors", lambda t: t.update(extra=torch.zeros(1)), "unknown tensor 'extra'"),
        ("tensors", lambda t: t["router.space.radius"].neg_(), "must be positive"),
        ("resume", lambda t: t["experts.1.layer_norms.adam"].fill_(-1), "count, variance or class out of range"),
        ("resume", lambda t: t.update({"contexts.0": torch.zeros(3)}), "context of stream 'a'"),
    ],
)
def test_bad_tensors_under_a_good_checksum(bank, file, change, message):
    def rewrite(listed):
        tensors = safetensors.torch.load((bank / listed[file]["name"]).read_bytes())
        change(tensors)
        data = safetensors.torch.save(tensors)
        (bank / listed[file]["name"]).write_bytes(data)
        listed[file].update(bytes=len(data), sha256=hashlib.sha256(data).hexdigest())

    edit_manifest(bank, rewrite)
    with pytest.raises(ValueError, match=message):
        load(bank)


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*bank-*", lambda data: data[:-9], "bytes, expected"),
        ("*bank-*", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ("*bank-*", None, "is missing"),
        ("*.json", lambda data: data[:100], "not valid JSON"),
        ("*.json", lambda data: data.replace(b'"cfa":', b'"cfa": "off", "cfa":'), "'cfa' stands twice"),
        ("*.json", lambda data: data + b" " * manifest.MAX_MANIFEST_BYTES, "the limit is"),
    ],
)
def test_damaged_files(bank, pattern, change, message):
    (path,) = bank.glob(pattern)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(ValueError, match=message):
        load(bank)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_by_a_windows_editor(learnt, bank, encoding):
    (bank / manifest.NAME).write_text((bank / manifest.NAME).read_text(), encoding, newline="\r\n")
    assert snapshot(load(bank)) == snapshot(learnt)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_at_any_moment_leaves_the_old_bank_or_the_new(learnt, bank):
    packages, states = [], []
    for seed in range(2):
        learnt(noisy(8, seed))
        packages.append(learnt._binding.package(learnt._server, True, None)), states.append(snapshot(learnt))
    lineage = Lineage({str(index): package.manifest.identity for index, package in enumerate(packages)})
    learnt.save_pretrained(bank)
    rng = random.Random(0)
    for _ in range(20):
        if (child := os.fork()) == 0:
            try:
                for index in range(100_000):
                    folder.write(bank, packages[index % 2], lineage)
            finally:
                os._exit(1)
        time.sleep(rng.uniform(0.02, 0.1))
        os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        assert snapshot(load(bank)) in states
    folder.write(bank, packages[0], lineage)
    assert len(list(bank.iterdir())) == 5  # with the lock


@pytest.mark.parametrize("failing", range(5))
def test_a_full_disk_leaves_the_old_bank_and_no_litter(learnt, bank, monkeypatch, failing):
    before, files, calls = snapshot(learnt), set(bank.iterdir()), iter(range(99))

    def fsync(_):
        if next(calls) >= failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    learnt(noisy(8, 9))
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space left.*intact"):
        learnt.save_pretrained(bank)
    assert snapshot(load(bank)) == before and set(bank.iterdir()) == files


def test_names_stay_text_in_the_card_and_own_text_survives(learnt, bank):
    readme = bank / "README.md"
    readme.write_text(
        readme.read_text().replace(card.BEGIN, f"Above é\n{card.BEGIN}") + "Below", "utf-8-sig", newline="\r\n"
    )
    learnt.name_expert(1, f"<img src=x>|[a](http://b)\n# `c` {card.END}")
    learnt.save_pretrained(bank)
    learnt.save_pretrained(bank)
    text = readme.read_text("utf-8")
    (row,) = (line for line in text.splitlines() if "img" in line)
    assert row.count("|") == 9 and not set(row) & set("<>[]`")
    assert [text.count(part) for part in ("Above é", "Below", card.END, "library_name")] == [1] * 4


def stored(version, kind, **arguments):
    place = ROOT / "tests" / "stored" / f"v{version}" / kind
    model = SwiTTAWrapper.from_pretrained(place / "bank", base_model=place / "base", **arguments)
    return model, safetensors.torch.load_file(place / "expected.safetensors")


@pytest.mark.parametrize("kind", [*OWN_PROCESSORS, "swin", "detr"])
def test_a_stored_bank_of_the_present_format_goes_on_as_it_did(kind):
    model, expected = stored(FORMAT_VERSION, kind)
    assert model.experts[0].name == "first"
    for step in range(2):
        out = model(expected[f"pixels.{step}"].float(), stream="a")
        assert torch.equal(out.expert_ids, expected[f"expert_ids.{step}"])
        torch.testing.assert_close(out.logits, expected[f"logits.{step}"], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("kind", OWN_PROCESSORS)
def test_a_bank_of_format_1_opens_whole_answers_as_it_did_and_goes_on_learning(kind, tmp_path):
    place = ROOT / "tests" / "stored" / "v1" / kind
    listed = json.loads((place / "bank" / manifest.NAME).read_text())
    frozen = safetensors.torch.load_file(place / "frozen.safetensors")
    model, _ = stored(1, kind, mode="frozen")
    assert [(e.id, e.name, e.images, e.steps) for e in model.experts] == [
        (e["id"], e["name"], e["images"], e["steps"]) for e in listed["experts"]
    ]
    assert list(model._server.keeper.state.contexts) == listed["streams"]
    model.save_pretrained(tmp_path)
    assert manifest.read(tmp_path / manifest.NAME).format_version == FORMAT_VERSION
    for each in (SwiTTAWrapper.from_pretrained(tmp_path, base_model=place / "base", mode="frozen"), model):
        out = each(frozen["pixels"].float(), stream="a")
        assert torch.equal(out.expert_ids, frozen["expert_ids"]) and out.expert_ids.any()
        torch.testing.assert_close(out.frame_logits, frozen["frame_logits"], atol=1e-4, rtol=1e-4)
    steps, model.mode = sum(expert.steps for expert in model.experts), "adapt"
    assert model(mixed(60, 20), stream="a").logits.isfinite().all()
    assert sum(expert.steps for expert in model.experts) > steps


def test_a_bank_of_format_1_takes_a_default_config_and_the_new_stages_once_calibrated():
    model, _ = stored(1, "resnet", config=SwiTTAConfig(cfa="off"))
    faint = {"pixel_values": 0.05 * mixed(4)}
    assert model.experts and not model._server.engine.frames(model._server.keeper.state.calibration, faint).lifted[0]
    model.calibrate(mixed(100), reset=True)
    assert all(model._server.engine.frames(model._server.keeper.state.calibration, faint).lifted)


@pytest.mark.parametrize("kind", ["vit", "segformer", "resnet"])
def test_a_bank_of_format_1_that_is_only_copied_stays_as_it_was(kind, tmp_path):
    place = ROOT / "tests" / "stored" / "v1" / kind / "bank"
    folder.write(tmp_path, folder.read(place))
    assert (tmp_path / manifest.NAME).read_bytes() == (place / manifest.NAME).read_bytes()


def test_a_damaged_bank_of_format_1_is_still_refused(tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "v1" / "vit" / "bank", tmp_path, dirs_exist_ok=True)
    edit_manifest(tmp_path, lambda listed: listed.update(experts=[3]))
    with pytest.raises(ValueError, match="damaged.*not of format 1"):
        folder.read(tmp_path)
