"""A tiny, untrained form of each of transformers' vision architectures, and images for it."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hf_swiftta.models.names import architectures

SIDE, CLASSES, QUERIES = 64, 5, 12

_PLAIN = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 48, "patch_size": 8}
_TOWER = {"vision_config": {**_PLAIN, "image_size": SIDE}}
_STAGES = {"hidden_sizes": [16, 16, 32, 32], "depths": [1, 1, 1, 1]}
_PYRAMID = {**_STAGES, "num_attention_heads": [1, 1, 2, 2]}
_WINDOWS = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
_DECODED = {**_PLAIN, "out_indices": [1, 2, 3, 4], "auxiliary_channels": 16, "pool_scales": [1, 2]}
_NECK = {"neck_hidden_sizes": [16] * 4, "fusion_hidden_size": 16}
_RESNET = {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [16, 32], "depths": [2, 2], "out_indices": [2]}
_DETR = {
    "backbone_config": _RESNET,
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "decoder_layers"), 2),
    "encoder_layers": 1,
    "num_queries": QUERIES,
}
_RT_DETR = {
    **_DETR,
    "backbone_config": {**_STAGES, "model_type": "rt_detr_resnet", "embedding_size": 16, "out_indices": [2, 3, 4]},
    "encoder_in_channels": [16, 32, 32],
    "encoder_hidden_dim": 32,
    "decoder_in_channels": [32] * 3,
}
_HGNET = {
    "stem_channels": [3, 16, 16],
    **dict.fromkeys(("stage_in_channels", "stage_mid_channels", "stage_out_channels", "hidden_sizes"), (16,) * 4),
    **dict.fromkeys(("stage_num_blocks", "stage_numb_of_layers"), (1,) * 4),
}
_D_FINE = {
    **_RT_DETR,
    "backbone_config": {**_HGNET, "model_type": "hgnet_v2", "out_indices": [2, 3, 4]},
    "encoder_in_channels": [16] * 3,
}
_LAYOUT = {
    **_D_FINE,
    "backbone_config": {**_HGNET, "model_type": "hgnet_v2", "out_indices": [1, 2, 3, 4]},
    "x4_feat_dim": 16,
}
_WINDOWED = {**_PLAIN, "image_size": SIDE, "out_indices": [2, 4], "num_windows": 4}
_LW_DETR = {
    "d_model": 32,
    "decoder_ffn_dim": 32,
    "decoder_layers": 2,
    "num_queries": QUERIES,
    "group_detr": 1,
    "decoder_self_attention_heads": 2,
    "decoder_cross_attention_heads": 2,
    "projector_scale_factors": [1.0],
}
#: What shrinks a config, by `model_type`. One that is not listed is tried with `_PLAIN`.
SHRUNK: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("beit", "data2vec-vision"), _DECODED),
    **dict.fromkeys(("clip", "metaclip_2", "siglip", "siglip2"), _TOWER),
    **dict.fromkeys(("convnext", "convnextv2"), _STAGES),
    **dict.fromkeys(("swin", "swinv2", "donut-swin"), _WINDOWS),
    **dict.fromkeys(("pvt", "pvt_v2"), _PYRAMID),
    **dict.fromkeys(("mobilenet_v1", "mobilenet_v2"), {"depth_multiplier": 0.25}),  # noqa: RUF024
    "bit": {**_STAGES, "hidden_sizes": [32] * 4, "embedding_size": 16, "num_groups": 2},
    "cvt": {"embed_dim": [16, 16, 32], "num_heads": [1, 1, 2], "depth": [1, 2, 3]},
    "dinat": {"embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "kernel_size": 3, "dilations": [[1], [1]]},
    "dpt": {**_PLAIN, **_NECK, "backbone_out_indices": [0, 1, 2, 3]},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.2, "hidden_dim": 320},
    "focalnet": {"embed_dim": 16, "hidden_sizes": [32, 32], "depths": [1, 1]},
    "hgnet_v2": _HGNET,
    "hiera": {"embed_dim": 8, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1], "image_size": [SIDE, SIDE]},
    "imagegpt": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "levit": {"hidden_sizes": [16, 32, 48], "num_attention_heads": [1, 2, 3], "depths": [1, 1, 1]},
    "mobilevit": {"hidden_sizes": [16] * 3, "neck_hidden_sizes": [16] * 6 + [32], "aspp_out_channels": 16},
    "mobilevitv2": {"width_multiplier": 0.25, "n_attn_blocks": [1, 1, 1], "aspp_out_channels": 16},
    "perceiver": {"num_latents": 8, "d_latents": 32, "num_self_attends_per_block": 2, "num_cross_attention_heads": 1},
    "poolformer": {**_STAGES, "layer_scale_init_value": 0.5},
    "pp_lcnet": {"scale": 0.25, "class_expand": 32},
    "regnet": {**_STAGES, "embedding_size": 16, "groups_width": 8},
    "resnet": {**_STAGES, "embedding_size": 16, "layer_type": "basic"},
    "sapiens2": {
        **_PLAIN,
        "num_key_value_attention_heads": 2,
        "head_config": {"upsample_out_channels": [16], "upsample_kernel_sizes": [4], "conv_out_channels": [16]},
    },
    "segformer": {**_PYRAMID, "decoder_hidden_size": 16},
    "shieldgemma2": {"text_config": {**_PLAIN, "model_type": "gemma3_text", "vocab_size": 64}, **_TOWER},
    "swiftformer": {"depths": [1, 1, 1, 1], "embed_dims": [16, 16, 32, 32]},
    "textnet": {"stem_out_channels": 16, "hidden_sizes": [16, 16, 16, 32, 32], "image_size": [SIDE, SIDE]},
    "timm_wrapper": {"architecture": "test_resnet"},
    "tipsv2_dpt": {
        **_NECK,
        "backbone_config": {
            "model_type": "tipsv2_vision_model",
            **_PLAIN,
            "image_size": SIDE,
            "out_indices": [1, 2, 3, 4],
            "reshape_hidden_states": False,
        },
    },
    "upernet": {
        "backbone_config": {"model_type": "convnext", **_STAGES, "out_indices": [1, 2, 3, 4]},
        **dict.fromkeys(("hidden_size", "auxiliary_channels"), 16),
        "auxiliary_in_channels": 32,
    },
    **dict.fromkeys(("detr", "conditional_detr", "dab-detr", "table-transformer"), _DETR),
    "deformable_detr": {**_DETR, "backbone_config": {**_RESNET, "out_indices": [1, 2]}, "num_feature_levels": 3},
    **dict.fromkeys(("rt_detr", "rt_detr_v2"), _RT_DETR),
    **dict.fromkeys(("d_fine", "deimv2", "pp_doclayout_v4"), _D_FINE),
    "pp_doclayout_v2": {**_D_FINE, "class_thresholds": [0.5] * CLASSES, "class_order": list(range(CLASSES))},
    "pp_doclayout_v3": _LAYOUT,
    "lw_detr": {**_LW_DETR, "backbone_config": {**_WINDOWED, "model_type": "lw_detr_vit", "pretrain_image_size": SIDE}},
    "rf_detr": {**_LW_DETR, "backbone_config": {**_WINDOWED, "model_type": "rf_detr_dinov2", "num_windows": 2}},
    "yolos": {**_PLAIN, "image_size": [SIDE, SIDE], "num_detection_tokens": QUERIES},
}
#: A Perceiver's width follows from its preprocessor. It has a token for each pixel, so its images are smaller.
_PERCEIVERS = {"Learned": 512, "Fourier": 261, "ConvProcessing": 322}


def miniature(architecture: str) -> tuple[Any, int]:
    """The model, and the side of its images."""
    model_type = architectures()[architecture]
    fields, side = copy.deepcopy({"image_size": SIDE, **SHRUNK.get(model_type, _PLAIN)}), SIDE
    if model_type == "perceiver":
        side = SIDE // 2
        fields |= {"d_model": _PERCEIVERS[architecture.rpartition("Classification")[2]], "image_size": side}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    config.num_labels = CLASSES
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return getattr(transformers, architecture)(config), side


@torch.no_grad()
def as_if_trained(model: nn.Module, side: int) -> nn.Module:
    """With weights through which an image gets, uneven norms, and the running statistics of clean images."""
    generator = torch.Generator().manual_seed(0)
    for module in model.eval().modules():
        if isinstance(module, (nn.Linear, nn.Conv2d)):
            module.weight.normal_(std=module.weight[0].numel() ** -0.5, generator=generator)
        elif "Norm" in type(module).__name__ and isinstance(getattr(module, "weight", None), Tensor):
            module.weight.uniform_(0.5, 1.5, generator=generator)  # type: ignore[operator]
            if isinstance(bias := getattr(module, "bias", None), Tensor):
                bias.normal_(std=0.1, generator=generator)
    for name, tokens in model.named_parameters():
        if name.endswith("detection_tokens"):  # YOLOS starts with all alike
            tokens.normal_(generator=generator)
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(images(32, side, 99))
    return model.eval()


def images(count: int, side: int, seed: int, shifted: bool = False) -> Tensor:
    """Smooth blobs; and in the shifted domain, those under a tint and a fine pattern."""
    coarse = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    clean = 0.3 * nn.functional.interpolate(coarse, (side, side), mode="bilinear")
    if not shifted:
        return clean
    tile = torch.randn(3, 2, 2, generator=torch.Generator().manual_seed(1000))
    return clean + 0.1 * tile.repeat(1, side // 2, side // 2) + torch.tensor([0.3, -0.2, 0.15])[:, None, None]
