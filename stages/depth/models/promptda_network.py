"""A forward pass of Prompt Depth Anything (Lin et al., 2025) over the modules of its transformers implementation."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from splatlabel.common.models import inference
from splatlabel.common.models.position_embeddings import interpolate_position_embeddings

PATCH_SIZE = 14
_MIN_PROMPT_RANGE_M = 0.02
_SATURATION_MARGIN = 0.002


@dataclass(frozen=True)
class PromptDA:
    model: Any
    """A `transformers.PromptDepthAnythingForDepthEstimation`."""
    _position_embeddings_by_shape: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    def __call__(self, rgb: Tensor, prompt_m: Tensor) -> Tensor:
        """Return (B, H, W) depth in metres from (B, H, W, 3) uint8 `rgb` and a (B, h, w) `prompt_m` without holes.

        Saturated pixels are 0. The library's `forward` is not used, because it divides by zero on a constant prompt
        and cannot mix precisions.
        """
        min_depth_m = prompt_m.amin((1, 2), keepdim=True)
        max_depth_m = prompt_m.amax((1, 2), keepdim=True)
        range_m = (max_depth_m - min_depth_m).clamp_min(_MIN_PROMPT_RANGE_M)
        offset_m = (min_depth_m + max_depth_m - range_m) / 2
        patch_grid = (rgb.shape[1] // PATCH_SIZE, rgb.shape[2] // PATCH_SIZE)
        features = self._extract_features(inference.normalise_image(rgb.permute(0, 3, 1, 2) / 255))
        normalised_prompt = ((prompt_m - offset_m) / range_m)[:, None]
        fused_features = self.model.neck(features, *patch_grid, prompt_depth=normalised_prompt)[-1]
        # The head runs at full resolution, so it takes one frame at a time to bound its memory.
        normalised_depth = torch.cat([self.model.head([frame], *patch_grid) for frame in fused_features.split(1)])
        # The output is confined to the prompt's range, so a value at either limit may be any depth beyond it.
        is_saturated = (normalised_depth <= _SATURATION_MARGIN) | (normalised_depth >= 1 - _SATURATION_MARGIN)
        return torch.where(is_saturated, 0, offset_m + normalised_depth * range_m)

    def _extract_features(self, pixels: Tensor) -> list[Tensor]:
        """Return the tokens after each of the backbone's output blocks.

        The backbone's `forward` would retain every block's output, and interpolate the position embeddings each call,
        differently from the original implementation.
        """
        backbone = self.model.backbone
        embeddings = backbone.embeddings
        shape = tuple(pixels.shape[2:])
        tokens = torch.cat([embeddings.cls_token.expand(len(pixels), -1, -1), embeddings.patch_embeddings(pixels)], 1)
        if shape not in self._position_embeddings_by_shape:
            self._position_embeddings_by_shape[shape] = _compute_position_embeddings(embeddings, shape)
        tokens = tokens + self._position_embeddings_by_shape[shape]
        features = []
        for name, block in zip(backbone.stage_names[1:], backbone.encoder.layer, strict=True):
            tokens = block(tokens)
            if name in backbone.out_features:
                features.append(backbone.layernorm(tokens) if backbone.config.apply_layernorm else tokens)
        return features


def _compute_position_embeddings(embeddings: Any, image_shape: tuple[int, ...]) -> Tensor:
    """Return the (1, 1 + patch count, width) position embeddings of a `Dinov2Embeddings` at (height, width)."""
    table = embeddings.position_embeddings
    grid = interpolate_position_embeddings(table[0, 1:], [side // PATCH_SIZE for side in image_shape])
    return torch.cat([table[:, :1], grid.flatten(2).transpose(1, 2)], 1)
