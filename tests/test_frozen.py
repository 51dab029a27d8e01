"""A frozen bank as one graph, and what a call asks of a device."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from tiny import base, calibrated, clean, detector, detector_processor, mixed, noisy, snapshot, tinted, trained
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmark.studies.miniatures import images
from hf_swiftta import SwiTTAWrapper
from hf_swiftta.devices import fetched
from hf_swiftta.method.health import Health

FAMILIES = ("vit", "resnet", "segformer", "detr")


@functools.cache
def subject(kind, preset="default"):
    """A wrapper; frames of its domains, clean, dark, blank and absurd ones; and clean ones to trace on."""
    if kind in ("detr", "yolos"):
        model = SwiTTAWrapper(detector(kind), image_processor=detector_processor(kind))
        model.calibrate(images(64, 64, 0))
        for seed in range(1, 4):
            model(images(8, 64, seed, shifted=True))
        x, example = torch.cat([images(3, 64, 9, shifted=True), images(2, 64, 9)]), images(2, 64, 8)
    else:
        model, x, example = trained(kind, preset), mixed(6, 30), clean(2, 8)
    model.mode = "frozen"
    return model, torch.cat([x, 0.1 * x[:3] - 0.8, 0 * x[:1]]), example


def expected(model, x):
    """By a copy that learns, and that works its table of experts out afresh."""
    twin = copy.deepcopy(model)
    twin.mode = "adapt"
    out = twin(x)
    return out.frame_logits, out.expert_ids, out.novel, *([] if out.pred_boxes is None else [out.pred_boxes])


def agree(outputs, wanted):
    torch.testing.assert_close(tuple(outputs), tuple(wanted), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "preset"),
    [
        *((kind, "default") for kind in (*FAMILIES, "swin", "distilled", "plain")),
        *((kind, "paper") for kind in ("vit", "resnet", "segformer")),
    ],
)
def test_the_graph_and_a_frozen_call_agree_with_a_call_that_learns(kind, preset):
    model, x, _ = subject(kind, preset)
    wanted, out = expected(model, x), model(x)
    assert wanted[1].any() and wanted[2].any() and not wanted[1].all()
    agree(model.export_frozen()(x), wanted)
    agree((out.frame_logits, out.expert_ids, out.novel), wanted[:3])


@pytest.mark.parametrize("kind", ["vit", "swin"])  # test_export.py takes the others through it
def test_an_export_on_clean_images_routes_every_domain_at_any_batch_size(kind):
    model, x, example = subject(kind, "default")
    program = torch.export.export(model.export_frozen(), (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    exported, head = program.module(), [node for node in program.graph.nodes if "classifier_weight" in node.name]
    assert all(len(weight.users) == 1 for weight in head)  # the pass that routes goes no further than it must
    for batch in (x, x[:1], x[-2:-1]):
        agree(exported(batch), expected(model, batch))


@pytest.mark.parametrize("kind", ["segformer", "detr"])  # test_hardware.py compiles the others
def test_it_compiles_to_one_graph_whatever_the_routes(kind):
    (model, x, _), graphs = subject(kind, "default"), []
    torch.compiler.reset()
    compiled = torch.compile(model.export_frozen(), fullgraph=True, backend=lambda g, _: graphs.append(g) or g.forward)
    for batch in (x[:3], x[-3:]):
        agree(compiled(batch), expected(model, batch))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore")
def test_the_graph_can_be_traced_and_the_wrapper_cannot():
    model, x, example = subject("resnet", "default")
    before = snapshot(model)
    agree(torch.jit.trace(model.export_frozen(), x.flip(0))(x), expected(model, x))
    for trace in (torch.jit.trace, torch.export.export, functools.partial(torch.export.export, strict=True)):
        with pytest.raises(Exception, match="export_frozen"):
            trace(model, (example,))
    with pytest.raises(TypeError, match="export_frozen"):
        torch.fx.symbolic_trace(model, {"pixel_mask": None, "stream": None})
    assert snapshot(model) == before


def test_the_graph_is_a_copy_that_keeps_its_router_in_full_precision():
    model, x = trained("vit"), mixed(6, 30)
    graph, wanted = model.export_frozen(), expected(model, x)
    model(mixed(18, 7)), model.drop_expert(1)
    agree(copy.deepcopy(graph)(x), wanted)
    logits, ids, _ = graph.bfloat16()(x)
    assert (logits.dtype, model.dtype) == (torch.bfloat16, torch.float32) and torch.equal(ids, wanted[1])
    assert graph.state_dict()["router.centroids_"].dtype == torch.float32
    with pytest.raises(TypeError, match="floating point"):
        graph(x.byte())


def test_a_parents_train_mode_moves_no_statistics():
    model, x, _ = subject("resnet", "default")
    agree(torch.nn.Sequential(model.export_frozen()).train()(x), expected(model, x))


@pytest.mark.parametrize("hooked", [False, True])
def test_a_vits_shortcut_gives_the_models_own_logits(hooked):
    model, x = trained("vit"), torch.cat([clean(3, 5), noisy(1)])
    attention = model.model.vit.layers[-1].attention
    for layer in (attention.k_proj, attention.v_proj):
        layer.bias.normal_()
    if hooked:
        attention.v_proj.register_forward_hook(lambda _, __, values: 2 * values)
    with model.frozen():
        out = model(x)
    assert out.expert_ids.bool().tolist() == [False, False, False, True]
    torch.testing.assert_close(out.frame_logits[:3], model.model(x).logits[:3], atol=1e-5, rtol=0)


def test_it_needs_a_calibration_but_no_experts():
    with pytest.raises(ValueError, match="no calibration"):
        SwiTTAWrapper(base()).export_frozen()
    model, x = calibrated(), torch.cat([clean(2, 5), noisy(2)])
    agree(model.export_frozen()(x), expected(model, x))


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_frozen_calls_follow_every_change_of_the_bank_and_of_the_weights(kind):
    model, x = trained(kind), mixed(6, 30)
    withdrawn = {"health": Health(fault="unrelated")}
    changes = [
        lambda: model(tinted(16, 5)),
        lambda: model._server.change_bank(lambda bank: bank.with_expert(2, replace(bank.get(2), **withdrawn))),
        lambda: [norm.module.bias.add_(0.5) for norm in model._server.engine.targets.norms.values()],
        lambda: model.drop_expert(1),
        lambda: model(noisy(16, 6)),
        model.double,
    ]
    for change in (lambda: None, *changes):
        change()
        with model.frozen():
            out = model(x)
        agree((out.frame_logits, out.expert_ids, out.novel), expected(model, x.to(model.dtype)))


class Link(TorchDispatchMode):
    """Notes what passes between the host and the meta device, which stands for a GPU. What is read back is ones."""

    def __init__(self):
        super().__init__()
        self.events, self.uploaded = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        kinds = {
            leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim
        }
        assert len(kinds) <= 1, f"{op} mixes devices"
        if op is torch.ops.aten._to_copy.default and (to := kwargs.get("device")) not in (None, args[0].device):
            if to.type == "cpu":
                self.events.append("read")
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            self.events.append("upload" if kwargs.get("non_blocking") else "upload and wait")
            self.uploaded.append(tuple(args[0].shape))
        return op(*args, **kwargs)  # any other way to read a value fails, since the device holds none


def on_a_device(model, frames, monkeypatch):
    """What passes to and from the device for each frame. A twin on the CPU supplies the values that a step fetches."""
    moved, replies = copy.deepcopy(model).to("meta"), []
    moved.model.register_forward_hook(lambda *_: link.events.append("model"))

    def fetch(*tensors):
        own = fetched(*tensors)
        replies.append(replies.pop() if tensors[0].is_meta else own)
        return replies[-1]

    monkeypatch.setattr("hf_swiftta.step.fetched", fetch)
    for frame in frames.split(1):
        wanted, frame = model(frame), frame.to("meta")
        with Link() as link:
            assert moved(frame).logits.is_meta
        yield link, wanted


@pytest.mark.parametrize("kind", ["vit", "resnet", "segformer", "swin", "yolos"])  # DETR itself reads its mask
def test_a_frozen_call_waits_once_before_its_result_and_uploads_nothing_of_the_bank(kind, monkeypatch):
    model, x, _ = subject(kind, "default")
    _, (link, _) = on_a_device(model, x[:2], monkeypatch)
    result = ["upload"] * (2 + (model.swiftta_config.cfa != "off"))  # the routes, and the logits after CFA
    assert link.events == ["read", "model", "read", *result]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("vit", {"layer_norms": False}),
        ("vit", {"layer_norms": True}),
        ("vit", {"layer_norms": True, "budget": 1.2}),  # most frames leave the deltas as they are
        ("segformer", {}),
        ("resnet", {}),
    ],
)
def test_a_learning_frame_waits_twice_and_uploads_no_expert(kind, fields, monkeypatch):
    model = trained(kind, images_per_step=2, **fields)
    monkeypatch.setattr("hf_swiftta.method.health.RATE", 0.5)  # so that some frames get a paired prediction
    learnt, domains = sum(expert.images for expert in model.experts), model._server.keeper.state.bank.domains
    # The first frame of each expert takes it to the device.
    _, _, _, *later = on_a_device(model, mixed(8, 40), monkeypatch)
    assert sum(expert.images for expert in model.experts) == learnt + 6
    for link, out in later:
        assert [event for event in link.events if event not in ("model", "upload")] == ["read", "read"]
        router, result = [domains.centroids.shape, (len(domains.ids),)], [out.logits.shape, out.expert_ids.shape]
        assert set(link.uploaded) <= {*router, *result} and len(link.uploaded) <= 6


def test_the_first_frames_of_a_new_expert_wait_no_more_often(monkeypatch):
    model = calibrated(router="single", layer_norms=True, prompts=2)
    list(on_a_device(model, noisy(3), monkeypatch))  # constants are uploaded once a process
    model.reset()
    _, *later = on_a_device(model, noisy(3), monkeypatch)
    assert [link.events.count("read") + link.events.count("upload and wait") for link, _ in later] == [2, 2]
