"""Tiny models and synthetic domains, shared by the tests."""

import copy
import json
import os
import runpy
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from benchmark.studies.miniatures import as_if_trained, miniature
from hf_swiftta import SwiTTAConfig, SwiTTAWrapper
from hf_swiftta.config import OVERRIDES
from hf_swiftta.models.form import tensor_in
from hf_swiftta.palette import CITYSCAPES

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the sample data is not in ../shared")
HAS_SEGFORMER_PROCESSOR = not getattr(transformers.SegformerImageProcessorPil, "is_dummy", False)
needs_segformer_processor = pytest.mark.skipif(
    not HAS_SEGFORMER_PROCESSOR, reason="before transformers 5.22, SegFormer's processor needs torchvision"
)
TRANSFORMERS = ("vit", "deit", "distilled", "segformer")
CNNS = ("resnet", "plain")
KINDS = (*TRANSFORMERS, *CNNS)
OWN_PROCESSORS = ("vit", pytest.param("segformer", marks=needs_segformer_processor), "resnet")
SIDE = 32
CALIBRATIONS = {}  # measured once, since that takes longer than most tests


# torch's releases draw a truncated normal differently, and a seed must give one model in all of them.
@mock.patch("transformers.initialization.trunc_normal_", torch.nn.init.normal_)
def base(kind="vit", seed=0, labels=10, side=SIDE):
    torch.manual_seed(seed)
    if kind in CNNS:
        return cnn(kind, labels)
    if kind == "segformer":
        config = transformers.SegformerConfig(
            depths=[1, 1, 1, 1],
            hidden_sizes=[8, 8, 16, 16],
            num_attention_heads=[1, 1, 2, 2],
            sr_ratios=[2, 2, 1, 1],
            decoder_hidden_size=16,
            id2label=dict(enumerate(CITYSCAPES)),
            initializer_range=0.2,
        )
        model = transformers.SegformerForSemanticSegmentation(config)
    elif kind == "swin":  # which is known by tracing alone
        shape = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4, "mlp_ratio": 1.0}
        config = transformers.SwinConfig(image_size=side, num_labels=labels, initializer_range=0.2, **shape)
        model = transformers.SwinForImageClassification(config)
    else:
        config_class, model_class = {
            "vit": (transformers.ViTConfig, transformers.ViTForImageClassification),
            "deit": (transformers.DeiTConfig, transformers.DeiTForImageClassification),
            "distilled": (transformers.DeiTConfig, transformers.DeiTForImageClassificationWithTeacher),
        }[kind]
        shape = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 48}
        rest = {"num_labels": labels, "hidden_dropout_prob": 0.2, "initializer_range": 0.1}
        model = model_class(config_class(image_size=side, patch_size=side // 4, **shape, **rest))
    with torch.no_grad():  # norms as they are after training, or a mix-up of weight and bias could not show
        for module in model.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.weight.uniform_(0.5, 1.5)
                module.bias.normal_(std=0.1)
    return model


def cnn(kind, labels):
    """With the running statistics of clean images, as training leaves them."""
    nn = torch.nn
    if kind == "resnet":
        shape = {"embedding_size": 16, "hidden_sizes": [16, 24], "depths": [1, 1], "layer_type": "basic"}
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=labels, **shape))
    else:
        model = nn.Sequential(
            *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Dropout(0.2)),
            *(nn.Conv2d(16, 12, 3, 2), nn.BatchNorm2d(12, affine=False), nn.ReLU(inplace=True)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, labels)),
        )
    with torch.no_grad():
        for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.momentum = 1.0
            if norm.affine:
                norm.weight.uniform_(0.5, 1.5)
                norm.bias.normal_(std=0.1)
        model(clean(100))
    return model


DETECTORS = {"detr": "Detr", "conditional": "ConditionalDetr", "yolos": "Yolos", "rt_detr": "RTDetr"}


def detector(kind="detr"):
    return as_if_trained(*miniature(f"{DETECTORS[kind]}ForObjectDetection"))


def detector_processor(kind="detr", **changes):
    size = {"height": 64, "width": 64} if kind == "rt_detr" else {"shortest_edge": 64, "longest_edge": 128}
    settings = {"size": size, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "do_normalize": True}
    return getattr(transformers, f"{DETECTORS[kind]}ImageProcessorPil")(**settings | changes)


def logits_of(model, pixels):
    return tensor_in(model(pixels)).detach()


def processor(kind="vit", side=SIDE):
    own = kind == "segformer" and HAS_SEGFORMER_PROCESSOR  # ViT's takes the same steps
    cls = transformers.SegformerImageProcessorPil if own else transformers.ViTImageProcessorPil
    return cls(size={"height": side, "width": side}, image_mean=[0.5] * 3, image_std=[0.5] * 3)


def saved_base(folder, kind="vit", **arguments):
    base(kind, **arguments).save_pretrained(folder)
    processor(kind, arguments.get("side", SIDE)).save_pretrained(folder)
    return folder


def saved_legacy(folder):
    """A SegFormer as NVIDIA published theirs."""
    model = base("segformer")
    model.save_pretrained(folder)
    weights = folder / "model.safetensors"  # under the names of the published files
    torch.save(safetensors.torch.load_file(weights), folder / "pytorch_model.bin")
    weights.unlink()
    settings = {"feature_extractor_type": "SegformerFeatureExtractor", "reduce_labels": False, "resample": 2}
    settings |= {"do_normalize": True, "do_resize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": SIDE}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def clean(count, seed=0, size=(SIDE, SIDE)):
    coarse = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return 0.3 * torch.nn.functional.interpolate(coarse, size, mode="bilinear")


def pattern(count, seed, domain, size=(SIDE, SIDE)):
    """Clean images under a fine pattern that stands for a domain."""
    tile = torch.randn(3, 2, 2, generator=torch.Generator().manual_seed(1000 + domain))
    return clean(count, 100 + seed, size) + 0.25 * (tile / tile.std()).repeat(1, size[0] // 2, size[1] // 2)


def noisy(count, seed=0, size=(SIDE, SIDE)):
    return pattern(count, seed, 0, size)


def tinted(count, seed=0, size=(SIDE, SIDE)):
    return clean(count, 200 + seed, size) + torch.tensor([0.4, -0.3, 0.2])[:, None, None]


def mixed(count, seed=0):
    return torch.stack([noisy(count, seed), tinted(count, seed), clean(count, 300 + seed)], dim=1).flatten(0, 1)[:count]


def calibrated(kind="vit", preset="default", **fields):
    fields = fields if kind == "segformer" else {"images_per_step": 8, **fields}
    model = SwiTTAWrapper(base(kind), SwiTTAConfig(preset=preset, **fields), image_processor=processor(kind))
    key = repr([kind, list(model._server.engine.corrections), *(fields.get(name) for name in OVERRIDES)])
    if key not in CALIBRATIONS:
        model.calibrate(clean(100))
        CALIBRATIONS[key] = model._server.keeper.state.calibration
    model._server.change(lambda state: replace(state, calibration=copy.deepcopy(CALIBRATIONS[key])))
    return model


def trained(kind, preset="default", **fields):
    model = calibrated(kind, preset, **fields)
    for seed in range(4):
        model(mixed(18, seed))
    assert any(expert.steps for expert in model.experts)
    return model


def pictures(pixels):
    values = ((pixels.clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy()
    return [Image.fromarray(np.ascontiguousarray(image)) for image in values]


def picture_folder(folder, pixels, name="frame{}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(pictures(pixels)):
        image.save(folder / name.format(index))
    return folder


def snapshot(model):
    """All that a wrapper has learnt, in a form that compares with ==. Tensor files are listed with their digests."""
    return model._binding.package(model._server, True, None).manifest.to_bytes()


def environment(**more):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests"), str(ROOT / "recipes")])
    return {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": paths, **more}


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def recipe(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "recipes" / name), run_name="__main__")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_processes(*arguments, **variables):
    port = free_port()
    launch = ("-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", port)
    python(*launch, *arguments, ACCELERATE_USE_CPU="true", **variables)


def tensors_of(model, expert_id):
    """All of one expert's state, by names such as "norm_deltas.values"."""
    state = model._server.keeper.state.bank.get(expert_id).state
    return {f"{correction}.{name}": tensor for correction, own in state.items() for name, tensor in own.items()}
