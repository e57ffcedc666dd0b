"""The released architectures with random weights, for testing loading and inference but not accuracy."""

from typing import NamedTuple

import torch
from transformers import Dinov2Config, PromptDepthAnythingConfig, PromptDepthAnythingForDepthEstimation

from splatlabel.stages.normals.models.moge_network import MoGe


class _PromptDAArchitecture(NamedTuple):
    width: int
    block_count: int
    head_count: int
    output_block_indices: list[int]
    neck_widths: list[int]
    fusion_width: int


_PROMPTDA_ARCHITECTURES = {
    "tiny": _PromptDAArchitecture(32, 4, 2, [1, 2, 3, 4], [8, 8, 16, 16], 8),
    "small": _PromptDAArchitecture(384, 12, 6, [3, 6, 9, 12], [48, 96, 192, 384], 64),
    "large": _PromptDAArchitecture(1024, 24, 16, [5, 12, 18, 24], [256, 512, 1024, 1024], 256),
}


def create_promptda(size):
    torch.manual_seed(0)
    architecture = _PROMPTDA_ARCHITECTURES[size]
    backbone_config = Dinov2Config(
        hidden_size=architecture.width,
        num_hidden_layers=architecture.block_count,
        num_attention_heads=architecture.head_count,
        out_indices=architecture.output_block_indices,
        image_size=518,
        patch_size=14,
        reshape_hidden_states=False,
    )
    config = PromptDepthAnythingConfig(
        backbone_config=backbone_config,
        reassemble_hidden_size=architecture.width,
        neck_hidden_sizes=architecture.neck_widths,
        fusion_hidden_size=architecture.fusion_width,
        depth_estimation_type="metric",
    )
    model = PromptDepthAnythingForDepthEstimation(config).eval()
    # transformers' initial weights are so small that the output would not depend on the input.
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            module.reset_parameters()
    model.head.conv3.weight.data *= 10
    return model


def create_moge_config(size):
    backbone, width, output_block_indices, neck_block_count = {
        "small": ("dinov2_vits14", 384, [5, 11], 1),
        "large": ("dinov2_vitl14", 1024, [5, 11, 17, 23], 2),
    }[size]
    level_widths = [width, 256, 128, 64, 32]

    def create_decoder_config(in_channels, out_channels, block_count):
        return {
            "dim_in": in_channels,
            "dim_out": out_channels and [None, None, None, None, out_channels],
            "dim_res_blocks": level_widths,
            "num_res_blocks": [0, block_count, block_count, block_count, 0],
            "res_block_in_norm": "none",
            "res_block_hidden_norm": "none",
            "resamplers": ["conv_transpose"] * 3 + ["bilinear"],
        }

    return {
        "encoder": {"backbone": backbone, "intermediate_layers": output_block_indices, "dim_out": width},
        "neck": create_decoder_config([width + 2, 2, 2, 2, 2], None, neck_block_count),
        "normal_head": create_decoder_config(level_widths, 3, 1),
        "mask_head": create_decoder_config(level_widths, 1, 1),
    }


def save_moge(directory, config, model=None):
    """Write `directory`/model.pt with the weights of `model`, or with random weights if it is None."""
    torch.manual_seed(0)
    if model is None:
        model = MoGe(config)
        model.mask_head.last_layer.bias.data.fill_(3)  # makes every pixel valid
    directory.mkdir(parents=True, exist_ok=True)
    torch.save({"model_config": config, "model": model.state_dict()}, directory / "model.pt")
