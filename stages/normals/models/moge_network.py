"""The normal and mask branches of MoGe-2 (Wang et al., 2025). Attributes are named after its checkpoint's keys."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from splatlabel.common.models import inference
from splatlabel.stages.normals.models.dinov2 import PATCH_SIZE, Backbone

_LEVEL_COUNT = 5


class _Conv3x3(nn.Conv2d):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(apply_replicate_padding(features))


def apply_replicate_padding(features: Tensor) -> Tensor:
    """Return (B, C, H, W) `features` padded by one pixel, in the same memory format.

    On CUDA, `functional.pad` returns channels-first memory, which would cost each convolution two transposes.
    `torch.compile` chooses the memory format itself.
    """
    if torch.compiler.is_compiling() or not features.is_contiguous(memory_format=torch.channels_last):
        return functional.pad(features, (1, 1, 1, 1), mode="replicate")
    batch_size, channel_count, height, width = features.shape
    padded = features.new_empty(batch_size, height + 2, width + 2, channel_count).permute(0, 3, 1, 2)
    padded[..., 1:-1, 1:-1] = features
    padded[..., 1:-1, 0] = features[..., 0]
    padded[..., 1:-1, -1] = features[..., -1]
    padded[..., 0, :] = padded[..., 1, :]
    padded[..., -1, :] = padded[..., -2, :]
    return padded


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        # The keys are the indices of the convolutions in the checkpoint's `nn.Sequential`.
        self.layers = nn.ModuleDict({"2": _Conv3x3(width, hidden_width), "5": _Conv3x3(hidden_width, width)})

    def forward(self, features: Tensor) -> Tensor:
        return features.add(self.layers["5"](self.layers["2"](features.relu()).relu_()))


def _create_upsampler(method: str, in_channels: int, out_channels: int) -> nn.Module:
    if method == "conv_transpose":
        return nn.Sequential(nn.ConvTranspose2d(in_channels, out_channels, 2, 2), _Conv3x3(out_channels, out_channels))
    if method == "bilinear":
        return nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), _Conv3x3(in_channels, out_channels))
    raise ValueError(f"its decoder upsamples with {method}, unlike the released models")


def _expand_to_levels(value: Any, level_count: int) -> list[Any]:
    """Return an option for each level. A configuration may give one value for all of them."""
    return list(value) if isinstance(value, list | tuple) else [value] * level_count


class _PyramidDecoder(nn.Module):
    """Each level has twice the resolution of the previous one, and a separate input."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        widths = config["dim_res_blocks"]
        hidden_ratio = config.get("dim_times_res_block_hidden", 1)
        norms = {config.get("res_block_in_norm"), config.get("res_block_hidden_norm")}
        *intermediate_output_widths, output_width = _expand_to_levels(config["dim_out"], len(widths))
        if norms != {"none"} or config.get("activation", "relu") != "relu" or any(intermediate_output_widths):
            raise ValueError("its decoder differs from that of the released models")
        self.input_blocks = nn.ModuleList(
            nn.Identity() if in_channels is None else nn.Conv2d(in_channels, width, 1)
            for in_channels, width in zip(_expand_to_levels(config["dim_in"], len(widths)), widths, strict=True)
        )
        block_counts = _expand_to_levels(config.get("num_res_blocks", 1), len(widths))
        self.res_blocks = nn.ModuleList(
            nn.Sequential(*(_ResidualBlock(width, hidden_ratio * width) for _ in range(block_count)))
            for width, block_count in zip(widths, block_counts, strict=True)
        )
        methods = _expand_to_levels(config["resamplers"], len(widths) - 1)
        self.resamplers = nn.ModuleList(map(_create_upsampler, methods, widths[:-1], widths[1:]))
        if output_width:
            self.output_blocks = nn.ModuleDict({str(len(widths) - 1): nn.Conv2d(widths[-1], output_width, 1)})

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs: list[Tensor] = []
        for level, level_input in enumerate(inputs):
            features = self.input_blocks[level](level_input)
            if outputs:
                features = features + self.resamplers[level - 1](outputs[-1])
            outputs.append(self.res_blocks[level](features))
        return outputs

    @property
    def last_layer(self) -> nn.Module:
        (layer,) = self.output_blocks.values()
        return layer

    def predict_map(self, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """Return the output of the finest level, resized to `shape` (height, width)."""
        return functional.interpolate(self.last_layer(self(inputs)[-1]), tuple(shape), mode="bilinear")


class _Encoder(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.backbone = Backbone(config["backbone"])
        layers = config["intermediate_layers"]  # the indices of the blocks, or a count of the last ones
        all_indices = range(len(self.backbone.blocks))
        self.output_block_indices = list(all_indices[-layers:] if isinstance(layers, int) else layers)
        self.output_projections = nn.ModuleList(
            nn.Conv2d(self.backbone.width, config["dim_out"], 1) for _ in self.output_block_indices
        )

    def forward(self, image: Tensor) -> Tensor:
        pairs = zip(self.output_projections, self.backbone(image, self.output_block_indices), strict=True)
        return torch.stack([projection(features) for projection, features in pairs]).sum(0)


class MoGe(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.encoder = _Encoder(config["encoder"])
        self.neck = _PyramidDecoder(config["neck"])
        self.normal_head = _PyramidDecoder(config["normal_head"])
        self.mask_head = _PyramidDecoder(config["mask_head"])

    def forward(self, image: Tensor, token_count: int) -> tuple[Tensor, Tensor]:
        """Return (B, 3, H, W) unit normals that face the camera, and (B, 1, H, W) validity logits.

        `image` is (B, 3, H, W) RGB in [0, 1]. It is resized to about `token_count` patches.
        """
        height, width = image.shape[2:]
        aspect_ratio = width / height
        row_count = round(math.sqrt(token_count / aspect_ratio))
        column_count = round(math.sqrt(token_count * aspect_ratio))
        input_shape = (row_count * PATCH_SIZE, column_count * PATCH_SIZE)
        image = functional.interpolate(image, input_shape, mode="bilinear", antialias=True)
        inputs = [
            _create_uv_grid(image.device, row_count * 2**level, column_count * 2**level, aspect_ratio)
            for level in range(_LEVEL_COUNT)
        ]
        features = self.encoder(inference.normalise_image(image))
        inputs[0] = torch.cat([features, inputs[0].to(features.dtype).expand(len(image), -1, -1, -1)], dim=1)
        pyramid = self.neck(inputs)
        normals = functional.normalize(self.normal_head.predict_map(pyramid, (height, width)), dim=1)
        return normals, self.mask_head.predict_map(pyramid, (height, width))


def _create_uv_grid(device: torch.device, height: int, width: int, aspect_ratio: float) -> Tensor:
    """Return the (1, 2, height, width) coordinates of the pixel centres, in units of half the image diagonal."""
    half_height = 1 / math.hypot(aspect_ratio, 1)
    u = torch.linspace(1 / width - 1, 1 - 1 / width, width, device=device) * half_height * aspect_ratio
    v = torch.linspace(1 / height - 1, 1 - 1 / height, height, device=device) * half_height
    return torch.stack([u.expand(height, width), v[:, None].expand(height, width)])[None]
