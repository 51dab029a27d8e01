"""The contract that every architecture keeps."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tiny import (
    KINDS,
    OWN_PROCESSORS,
    base,
    calibrated,
    clean,
    logits_of,
    mixed,
    noisy,
    pattern,
    pictures,
    snapshot,
    tensors_of,
    tinted,
    trained,
)

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.method import health

VARIANTS = [*((kind, "default") for kind in KINDS), *((kind, "paper") for kind in ("vit", "segformer", "resnet"))]
GRADIENTS = {"layer_norms": True, "norm_statistics": False}


@pytest.mark.parametrize(("kind", "preset"), VARIANTS)
@pytest.mark.usefixtures("as_if_even")
def test_the_base_model_never_changes(kind, preset):
    model, x = trained(kind, preset), noisy(3, 9)
    # Frozen, as the wrapper's is: torch picks some of SegFormer's kernels by whether a weight needs a gradient.
    expected = logits_of(base(kind).eval().requires_grad_(False), x)
    with model.disabled():
        out = model(x)
    assert torch.equal(out.logits, expected) and not out.expert_ids.any()
    assert torch.equal(logits_of(model.train().model, x), expected)
    assert not torch.allclose(model(x).frame_logits, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("kind", "preset"), VARIANTS)
def test_an_image_is_served_by_its_own_expert_whatever_else_the_batch_holds(kind, preset):
    model, x = trained(kind, preset), torch.cat([mixed(6, 9), torch.zeros(1, 3, 32, 32)])
    before = model._binding.package(model._server, False, None).manifest
    with model.frozen():
        together, alone = model(x), torch.cat([model(image[None]).frame_logits for image in x])
    assert len(set(together.expert_ids.tolist())) >= 3
    torch.testing.assert_close(together.frame_logits, alone, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(together.frame_logits[-1], logits_of(model.model, x)[-1], atol=1e-4, rtol=1e-4)
    assert model._binding.package(model._server, False, None).manifest == before


@pytest.mark.parametrize(("kind", "fields"), [("vit", {}), ("vit", GRADIENTS), ("segformer", {}), ("resnet", {})])
@pytest.mark.usefixtures("as_if_even")
def test_an_output_precedes_the_update_and_few_images_take_a_second_pass(kind, fields):
    model, passes = trained(kind, **fields), []
    with model.frozen():
        expected = model(noisy(16, 9)).frame_logits
    model.model.register_forward_hook(lambda _, __, output: passes.append(len(output.logits)))
    out, *_ = [model(noisy(16, seed)) for seed in range(9, 13)]
    torch.testing.assert_close(out.frame_logits, expected, atol=1e-6, rtol=0)
    assert passes.count(16) == 4 and 0 < sum(passes) - 64 <= 64 * health.RATE_IN_DOUBT + 2
    assert not any(tensor.requires_grad for tensor in out.values())
    assert not torch.allclose(model(noisy(16, 9)).frame_logits, expected, atol=1e-5, rtol=0)


def test_an_expert_serves_from_the_batch_after_the_one_that_created_it(vit):
    assert not vit(noisy(32)).expert_ids.any()
    assert [(expert.id, expert.images) for expert in vit.experts] == [(1, 0)]
    out = vit(noisy(4, 1))
    assert out.expert_ids.tolist() == [1] * 4 and vit.experts[0].images == 4
    torch.testing.assert_close(out.frame_logits, logits_of(vit.model, noisy(4, 1)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["vit", "distilled", "segformer", "resnet", "plain"])
@pytest.mark.usefixtures("as_if_even")
def test_an_expert_brings_its_domains_logits_nearer_to_those_of_the_clean_images(kind):
    model = calibrated(kind, recentre=kind == "vit", guard=False)  # A tiny ViT's two matched norms barely mend a tint.
    for seed in range(8):
        model(tinted(16, seed))
    x, wanted = tinted(16, 50), logits_of(model.model, clean(16, 250))  # the same images, with no tint
    assert (model(x).frame_logits - wanted).norm() < 0.95 * (logits_of(model.model, x) - wanted).norm()


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("vit", {"layer_norms": True, "equaliser": False}),
        ("segformer", {"layer_norms": True, "learning_rate": 0.02}),
        ("vit", {"layer_norms": False, "equaliser": False, "prompts": 4, "learning_rate": 0.3}),
    ],
)
def test_gradients_alone_lower_the_alignment_loss(kind, fields):
    model = calibrated(kind, norm_statistics=False, class_term=False, guard=False, settle_after=0, **fields)
    for seed in range(24):
        model(tinted(8, seed))
    expert = max(model.experts, key=lambda expert: expert.images)
    assert expert.gap < 0.75 * expert.first_gap


@pytest.mark.parametrize("units", ["relative", "plain"])
def test_a_step_matches_training_the_norms_by_hand(units):
    fields = {"optimizer": "sgd", "gradient_momentum": 0.0, "schedule": "constant", "learning_rate": 0.5}
    fields |= {"alignment_weight": 1.0, "entropy_weight": 0.02, "statistics_momentum": 0.9, "class_term": False}
    model = calibrated(router="single", delta_units=units, equaliser=False, recentre=False, **GRADIENTS, **fields)
    model(tinted(1, 1))
    model(x := tinted(8))

    twin, source = base().eval(), model._server.keeper.state.calibration.sources["norm_deltas"]
    final = twin.vit.layernorm

    def features(pixels):
        token = twin.vit(pixels).last_hidden_state[:, 0]
        return (token - final.bias) / final.weight, twin.classifier(token)

    home, (away, logits) = features(clean(100))[0].detach(), features(x)
    (home_sd, home_mean), (sd, mean) = (torch.std_mean(f, 0, correction=0) for f in (home, away))
    loss = ((mean - home_mean).square().sum() + (sd - home_sd).square().sum()) / home_sd.square().sum()
    (loss + 0.02 * torch.distributions.Categorical(logits=logits).entropy().mean()).backward()
    norms = [norm for block in twin.vit.layers[1:] for norm in (block.layernorm_before, block.layernorm_after)]
    with torch.no_grad(), model.frozen():
        for norm, deviation in zip(norms, source["deviation"].split(32), strict=True):
            for_weight, for_bias = (norm.weight**2, (deviation * norm.weight) ** 2) if units == "relative" else (1, 1)
            norm.weight -= 0.5 * for_weight * norm.weight.grad
            norm.bias -= 0.5 * for_bias * norm.bias.grad
        assert (twin(x).logits - logits).abs().max() > 0.05
        torch.testing.assert_close(model(x).frame_logits, twin(x).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("without", [{"cfa": "off"}, {"guard": False}])
def test_neither_cfa_nor_the_check_for_harm_changes_what_is_learnt(without):
    usual, other = trained("vit", layer_norms=True), trained("vit", layer_norms=True, **without)
    for expert in usual.experts:
        torch.testing.assert_close(tensors_of(usual, expert.id), tensors_of(other, expert.id), atol=0, rtol=0)


@pytest.mark.parametrize("batch", [1, 2, 8])
def test_an_expert_steps_by_images_not_by_calls(batch):
    model = calibrated(router="single", **GRADIENTS)
    model(noisy(1, 1))
    for x in noisy(24).split(batch):
        model(x)
    assert (model.experts[0].images, model.experts[0].steps) == (24, 3)
    assert tensors_of(model, 1)["norm_deltas.steps"] == 3


def test_experts_do_not_disturb_each_other(learnt):
    with learnt.frozen():
        before = learnt(noisy(4, 9)).frame_logits
    for seed in range(5):
        learnt(tinted(8, seed))
    with learnt.frozen():
        assert torch.equal(learnt(noisy(4, 9)).frame_logits, before)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("kind", "fields"), [("vit", {"layer_norms": True}), ("segformer", {}), ("resnet", {})])
def test_it_learns_alike_under_the_callers_grad_mode(kind, fields, context):
    outside = trained(kind, **fields)
    with context():
        inside = calibrated(kind, **fields)
        if context is torch.inference_mode:
            inside.calibrate(clean(100))
        for seed in range(4):
            inside(mixed(18, seed))
    assert torch.equal(inside(mixed(6, 9)).logits, outside(mixed(6, 9)).logits)
    assert snapshot(inside) == snapshot(outside) == snapshot(copy.deepcopy(outside))
    with context():
        assert inside.double()(mixed(18)).logits.isfinite().all()


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float64", "autocast"])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [("vit", {"preset": "paper"}), ("vit", {"layer_norms": True}), ("segformer", {}), ("resnet", {})],
)
def test_experts_stay_fp32_in_any_precision(kind, fields, precision):
    model = calibrated(kind, **fields).to(torch.float32 if precision == "autocast" else getattr(torch, precision))
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        outputs = [model(tinted(16, seed)).logits for seed in range(3)]
    assert outputs[-1].isfinite().all() and any(expert.steps for expert in model.experts)
    assert {t.dtype for expert in model.experts for t in tensors_of(model, expert.id).values()} == {torch.float32}


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_blank_frames_are_served_and_not_learnt_from(preset):
    model = trained("vit", preset)
    before, manifest = model._server.keeper.state, model._binding.package(model._server, False).manifest
    out = model(torch.tensor([-1.0, 0, 1]).repeat(10)[:, None, None, None].expand(-1, 3, 32, 32))
    assert out.logits.isfinite().all() and out.novel.all() and not out.expert_ids.any()
    after = model._server.keeper.state
    assert model._binding.package(model._server, False).manifest == manifest
    assert torch.equal(after.bank.domains.recent, before.bank.domains.recent)
    torch.testing.assert_close(after.contexts, before.contexts, atol=0, rtol=0)


@pytest.mark.parametrize("place", ["corrections.recentring.Recentring.update", "method.cfa.Filter.step"])
def test_an_interrupted_call_changes_nothing(learnt, monkeypatch, place):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = snapshot(learnt)
    monkeypatch.setattr(f"hf_swiftta.{place}", interrupt)
    with pytest.raises(KeyboardInterrupt):
        learnt(torch.cat([pattern(10, 0, 5), noisy(10)]))
    assert snapshot(learnt) == before
    assert torch.equal(learnt.model(noisy(2)).logits, base().eval()(noisy(2)).logits)


def test_reset_forgets_all_but_the_calibration_and_the_ids_used(learnt):
    learnt.reset(stream="a")
    assert list(learnt._server.keeper.state.contexts) == ["b"] and learnt.experts
    learnt.reset()
    fresh = calibrated()
    for seed in range(4):
        assert torch.equal(learnt(mixed(18, seed), stream="b").logits, fresh(mixed(18, seed), stream="b").logits)
    assert min(expert.id for expert in learnt.experts) == 3


def test_naming_pinning_and_dropping(learnt):
    learnt.name_expert(1, "fog")
    learnt.pin_expert(1)
    pinned = learnt.experts[0]
    assert set(learnt(noisy(20, 7)).expert_ids.tolist()) == {1}
    assert learnt.experts[0] == pinned and pinned.name == "fog"
    learnt.pin_expert(1, False)
    learnt.drop_expert(2)
    assert learnt(torch.cat([tinted(16, 8), noisy(1, 8)])).expert_ids[[0, -1]].tolist() == [0, 1]
    assert learnt(torch.cat([tinted(1, 9), noisy(1, 9)])).expert_ids.tolist() == [3, 1]
    assert learnt.experts[0].images == pinned.images + 2
    with pytest.raises(ValueError, match=r"no expert 2.*\[1, 3\]"):
        learnt.drop_expert(2)


def test_a_full_bank_records_each_merge_and_logs_it_once(caplog):
    model = calibrated(max_experts=2)
    served = {
        i for domain in range(4) for seed in range(2) for i in model(pattern(16, seed, domain)).expert_ids.tolist()
    }
    merged = [expert_id for expert in model.experts for expert_id in expert.merged]
    assert len(model.experts) == 2 and served - {0} <= {*merged, *(expert.id for expert in model.experts)}
    assert merged and all(caplog.text.count(f"so expert {gone} was merged") == 1 for gone in merged)
    with pytest.raises(ValueError, match="was merged into"):
        model.export_expert(merged[0])


def test_context_managers_hold_for_one_thread_and_mode_for_all(vit):
    with ThreadPoolExecutor(1) as other:
        with vit.frozen():
            with vit.disabled():
                assert (vit.mode, other.submit(lambda: vit.mode).result()) == ("disabled", "adapt")
            assert vit.mode == "frozen"
        vit.mode = "frozen"
        assert other.submit(lambda: vit.eval().mode).result() == "frozen"


def test_threads_lose_no_update_and_saves_are_consistent(tmp_path):
    model, done = calibrated(router="single", guard=False), threading.Event()
    model(noisy(1, 99), stream="a")
    untouched = model.model(clean(2)).logits

    def camera(name):
        for seed in range(8):
            model(noisy(4, seed), stream=name)
            with model.disabled():
                assert torch.equal(model(clean(2)).logits, untouched)

    def saver():
        while not done.is_set():
            model.save_pretrained(tmp_path)
            state = SwiTTAWrapper.from_pretrained(tmp_path, base_model=model.model)._server.keeper.state
            expert = state.bank.get(1)
            assert state.bank.domains.counts[1] == state.bank.frames == 1 + expert.images
            assert expert.steps == expert.images // 8

    with ThreadPoolExecutor(5) as pool:
        saving, cameras = pool.submit(saver), [pool.submit(camera, name) for name in "abcd"]
        try:
            [camera.result() for camera in cameras]
        finally:
            done.set()
        saving.result()
    assert model.experts[0].images == 128 and sorted(model._server.keeper.state.contexts) == list("abcd")


@pytest.mark.parametrize(("kind", "fields"), [("vit", {"layer_norms": True}), ("resnet", {})])
def test_a_call_leaves_no_tensors_to_the_cycle_collector(kind, fields):
    model = trained(kind, **fields)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for seed in range(3):
            model(noisy(8, 10 + seed))
        gc.collect()
        assert not sum(type(thing) is torch.Tensor for thing in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        *((kind, {}) for kind in KINDS),
        *((k, {"layer_norms": True, "delta_units": u}) for k in ("vit", "segformer") for u in ("relative", "plain")),
    ],
)
@pytest.mark.usefixtures("as_if_even")
def test_an_exported_expert_is_a_plain_model_with_the_same_logits(kind, fields, tmp_path):
    model, x = trained(kind, **fields), tinted(1, 9)
    with model.frozen():
        out = model(x)
    exported = model.export_expert(int(out.expert_ids))
    assert not any(module._forward_pre_hooks for module in exported.modules())
    if kind != "plain":
        exported.save_pretrained(tmp_path)
        exported = type(exported).from_pretrained(tmp_path)
    torch.testing.assert_close(logits_of(exported, x), out.frame_logits, atol=1e-4, rtol=0)
    assert (logits_of(model.model, x) - out.frame_logits).abs().max() > 1e-3


def test_prompts_cannot_be_exported():
    model = trained("vit", "paper")
    with pytest.raises(ValueError, match="8 prompts.*prompts=0"):
        model.export_expert(model.experts[0].id)


@pytest.mark.parametrize("kind", OWN_PROCESSORS)
def test_pipeline_adapts_and_logs_nothing(kind, caplog, monkeypatch):
    monkeypatch.setattr(transformers.logging.get_logger("transformers"), "propagate", True)
    model, images = calibrated(kind), pictures(tinted(26))
    twin = copy.deepcopy(model)
    pipeline = transformers.pipeline(model.task, model=model, image_processor=model.image_processor, device="cpu")
    results, expected = pipeline(images), twin.predict(images, batch_size=1)
    assert model.experts[0].steps and snapshot(model) == snapshot(twin)
    if kind != "segformer":
        assert [result[0]["label"] for result in results] == [result.label for result in expected]
    else:
        assert {part["label"] for part in results[-1]} == {model.config.id2label[i] for i in expected[-1].mask.flat}
    assert not caplog.records and "SwiTTAWrapper" in repr(pipeline)


def test_predict_gives_the_calls_answer(learnt):
    images = pictures(mixed(5, 9))
    out = copy.deepcopy(learnt)(learnt.image_processor(images, return_tensors="pt").pixel_values)
    results = learnt.predict(images, top_k=3)
    assert [r.label_id for r in results] == out.logits.argmax(1).tolist()
    assert [r.expert_id for r in results] == out.expert_ids.tolist()
    scores, ids = out.logits[0].exp().topk(3)
    assert [entry.score for entry in results[0].top_k] == pytest.approx(scores.tolist())
    assert [entry.label_id for entry in results[0].top_k] == ids.tolist()


def test_frames_may_change_size_and_masks_fit_each():
    model = calibrated("segformer")
    model.image_processor.do_resize = False
    sizes = [(32, 48), (64, 32), (50, 70)] * 7
    results = model.predict([pictures(tinted(1, seed, size))[0] for seed, size in enumerate(sizes)], batch_size=4)
    assert [result.mask.shape for result in results] == sizes and any(expert.steps for expert in model.experts)


def test_a_vit_takes_the_size_that_its_processor_was_given(vit):
    vit.image_processor = transformers.ViTImageProcessorPil(size={"height": 48, "width": 48})
    x = clean(2, size=(48, 48))
    with vit.disabled():
        assert torch.equal(vit(x).logits, vit.model(x, interpolate_pos_encoding=True).logits)


def test_the_norm_deltas_of_segformer_b5_are_92800_values():
    shape = {"hidden_sizes": [64, 128, 320, 512], "mlp_ratios": [1] * 4}  # its MLPs hold no norm
    model = SwiTTAWrapper(
        transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(depths=[3, 6, 40, 3], **shape))
    )
    engine = model._server.engine
    assert (len(engine.targets.norms), engine.corrections["norm_deltas"].initial().numel()) == (161, 92_800)
