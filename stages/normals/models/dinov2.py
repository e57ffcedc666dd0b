"""The DINOv2 backbone. Module attributes are named after the keys of MoGe-2's checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from splatlabel.common.models.position_embeddings import interpolate_position_embeddings

PATCH_SIZE = 14
_WIDTH_AND_BLOCK_COUNT = {"dinov2_vits14": (384, 12), "dinov2_vitb14": (768, 12), "dinov2_vitl14": (1024, 24)}
_HEAD_WIDTH = 64
_TRAINING_GRID_SIZE = 37  # patches per side


class _LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))


class _TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})
        self.ls1 = _LayerScale(width)
        self.ls2 = _LayerScale(width)

    def forward(self, tokens: Tensor) -> Tensor:
        projections = self.attn["qkv"](self.norm1(tokens)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2) for part in projections)
        attention = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(tokens.shape)
        tokens = torch.addcmul(tokens, self.attn["proj"](attention), self.ls1.gamma)
        hidden = functional.gelu(self.mlp["fc1"](self.norm2(tokens)))
        return torch.addcmul(tokens, self.mlp["fc2"](hidden), self.ls2.gamma)


class Backbone(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.width, block_count = _WIDTH_AND_BLOCK_COUNT[name]
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, self.width, PATCH_SIZE, PATCH_SIZE)})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, self.width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + _TRAINING_GRID_SIZE**2, self.width))
        self.blocks = nn.ModuleList(_TransformerBlock(self.width) for _ in range(block_count))
        self.norm = nn.LayerNorm(self.width, eps=1e-6)
        self._position_embeddings_by_shape: dict[torch.Size, Tensor] = {}

    def forward(self, image: Tensor, output_block_indices: Sequence[int]) -> list[Tensor]:
        """Return the (B, width, rows, columns) features after each block in `output_block_indices`."""
        patches = self.patch_embed["proj"](image)
        grid_shape = patches.shape[2:]
        if grid_shape not in self._position_embeddings_by_shape:
            embeddings = interpolate_position_embeddings(self.pos_embed[0, 1:], grid_shape)
            self._position_embeddings_by_shape[grid_shape] = embeddings
        class_token = (self.cls_token + self.pos_embed[:, :1]).expand(len(image), 1, self.width)
        patch_tokens = (patches + self._position_embeddings_by_shape[grid_shape]).flatten(2).transpose(1, 2)
        tokens = torch.cat([class_token, patch_tokens], dim=1)
        features = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in output_block_indices:
                features.append(self.norm(tokens[:, 1:]).transpose(1, 2).unflatten(2, grid_shape))
        return features
