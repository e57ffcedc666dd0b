"""Train a small network that upsamples LiDAR depth, guided by colour, and compare it with bilinear interpolation.

Usage: python examples/train_depth.py URI [STEPS]

`make bench-training` trains the same network on three kinds of target, and scores each against true depth.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import splatlabel

NEIGHBOUR_OFFSETS = (-3, -1, 0, 1, 3)  # in LiDAR pixels, on each axis
NEIGHBOUR_COUNT = len(NEIGHBOUR_OFFSETS) ** 2
FEATURE_COUNT = 6  # luma, two chromas, log depth, x and y
CROP_SIDE = 20  # in LiDAR pixels
BATCH_SIZE = 12
LEARNING_RATE = 4e-3
MAX_FRAME_COUNT = 100
MIN_DEPTH_M = 0.05
YUV_FROM_RGB = torch.tensor([[1 / 3, 1 / 3, 1 / 3], [1, 0, -1], [-0.5, 1, -0.5]])


class Example(NamedTuple):
    """A frame or a crop. The sides of `rgb` and `target_m` are an integer multiple of those of `lidar_m`."""

    rgb: Tensor
    """(3, H, W) from 0 to 255."""
    lidar_m: Tensor
    """(1, h, w)."""
    target_m: Tensor
    """(1, H, W), 0 where there is no label."""


def gather_neighbours(image: Tensor) -> Tensor:
    """Return each pixel's neighbours minus the pixel, shape (B, h, w, C, NEIGHBOUR_COUNT), from (B, C, h, w)."""
    rows, columns = (
        (torch.arange(side)[:, None] + torch.tensor(NEIGHBOUR_OFFSETS)).clamp(0, side - 1) for side in image.shape[2:]
    )
    indices = rows[:, None, :, None] * image.shape[3] + columns[None, :, None, :]
    neighbours = image.flatten(2).index_select(2, indices.flatten()).view(*image.shape, NEIGHBOUR_COUNT)
    return (neighbours - image[..., None]).permute(0, 2, 3, 1, 4)


def upsample(image: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(image, tuple(size), mode="bilinear")


class GuidedUpsampler(nn.Module):
    """Joint bilateral upsampling whose parameters a CNN predicts for each LiDAR pixel.

    The CNN deblurs the LiDAR. Each output pixel then attends to the neighbouring LiDAR pixels, by their distance in
    colour, depth and position. A gate blends the result with bilinear interpolation, which is better on surfaces.
    """

    def __init__(self, channel_count: int = 32) -> None:
        super().__init__()
        self.stem = nn.Conv2d(2 * NEIGHBOUR_COUNT, channel_count, 1)
        self.blocks = nn.ModuleList(nn.Conv2d(channel_count, channel_count, 3, padding=1) for _ in range(3))
        self.head = nn.Conv2d(channel_count, 2 + FEATURE_COUNT + NEIGHBOUR_COUNT, 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, rgb: Tensor, lidar_m: Tensor) -> Tensor:
        """Return (B, 1, H, W) depth in metres from (B, 3, H, W) `rgb` and (B, 1, h, w) `lidar_m`."""
        scale = rgb.shape[-1] // lidar_m.shape[-1]
        log_depth = lidar_m.clamp_min(MIN_DEPTH_M).log()
        colour = torch.einsum("yc,bchw->byhw", YUV_FROM_RGB, rgb / 255)
        coarse_colour = functional.avg_pool2d(colour, scale)
        colour_keys = gather_neighbours(coarse_colour)
        depth_differences = gather_neighbours(log_depth)[..., 0, :]
        # The CNN gets only differences, so it is invariant to the scene's scale and colours.
        depth_range = depth_differences.abs().amax(-1, keepdim=True) + 0.003
        colour_distances = colour_keys.square().sum(-2)
        colour_range = colour_distances.mean(-1, keepdim=True).sqrt() + 0.02
        inputs = torch.cat([2 * depth_differences / depth_range, (colour_distances.sqrt() / colour_range) - 1], -1)
        inputs[..., NEIGHBOUR_COUNT // 2] = 0.5 * (depth_range[..., 0] / 0.05).log()
        inputs[..., NEIGHBOUR_COUNT + NEIGHBOUR_COUNT // 2] = (colour_range[..., 0] / 0.08).log()
        hidden = self.stem(inputs.permute(0, 3, 1, 2))
        for block in self.blocks:
            hidden = hidden + block(hidden.relu())
        outputs = self.head(hidden.relu()).permute(0, 2, 3, 1)
        correction, gate, log_precisions, biases = outputs.split([1, 1, FEATURE_COUNT, NEIGHBOUR_COUNT], -1)
        deblurred = log_depth + (0.2 * correction * depth_range).permute(0, 3, 1, 2)
        smooth = upsample(deblurred, rgb.shape[-2:])

        def split_cells(image: Tensor, centre: Tensor) -> Tensor:
            """Return (B, h, w, scale², C): the pixels of `image` in each LiDAR pixel, minus `centre`."""
            cells = functional.pixel_unshuffle(image, scale).unflatten(1, (-1, scale**2)) - centre[:, :, None]
            return cells.permute(0, 3, 4, 2, 1)

        values = gather_neighbours(deblurred)
        smooth_cells = split_cells(smooth, deblurred)
        steps = (torch.arange(scale) + 0.5) / scale - 0.5
        offsets = torch.tensor(NEIGHBOUR_OFFSETS).float()
        query_positions = torch.cartesian_prod(steps, steps).expand(*values.shape[:3], -1, -1)
        key_positions = torch.cartesian_prod(offsets, offsets).T.expand(*values.shape[:3], -1, -1)
        queries = torch.cat([split_cells(colour, coarse_colour), smooth_cells, query_positions], -1)
        keys = torch.cat([colour_keys, values, key_positions], -2)
        widths = torch.cat([0.5 * colour_range.expand(-1, -1, -1, 3), 0.5 * depth_range], -1)
        precisions = (log_precisions.clamp(max=8).exp() / functional.pad(widths, (0, 2), value=3.0).square())[..., None]
        # The weighted squared distance, without the query's own term, which the softmax cancels.
        weighted_keys = precisions * keys
        logits = 2 * queries @ weighted_keys + (biases - (weighted_keys * keys).sum(-2))[..., None, :]
        attended = (logits.softmax(-1) * values).sum(-1)
        residuals = (gate - 1).sigmoid() * (attended - smooth_cells[..., 0])
        return (smooth + functional.pixel_shuffle(residuals.permute(0, 3, 1, 2), scale)).exp()


def iter_batches(frames: Sequence[Example]) -> Iterator[Example]:
    """Yield batches of augmented crops, which are centred on the LiDAR's depth edges more often than elsewhere."""
    margin = CROP_SIDE // 2
    centres = []
    for frame_index, frame in enumerate(frames):
        log_depth = frame.lidar_m.clamp_min(MIN_DEPTH_M).log()
        depth_range = functional.max_pool2d(log_depth, 3, 1, 1) + functional.max_pool2d(-log_depth, 3, 1, 1)
        weights = 0.003 + (depth_range[0, margin:-margin, margin:-margin] - 0.03).clamp(0, 0.2)
        indices = torch.multinomial(weights.flatten(), int(weights.sum()) + 1, replacement=True)
        centres += [(frame_index, *divmod(index, weights.shape[1])) for index in indices.tolist()]
    while True:
        selected = (centres[index] for index in torch.randint(len(centres), (BATCH_SIZE,)))
        crops = [augment_crop(cut_crop(frames[frame_index], top, left)) for frame_index, top, left in selected]
        yield Example(*map(torch.stack, zip(*crops, strict=True)))


def cut_crop(frame: Example, top: int, left: int) -> Example:
    scales = (image.shape[-1] // frame.lidar_m.shape[-1] for image in frame)
    return Example(
        *(
            image.narrow(1, top * scale, CROP_SIDE * scale).narrow(2, left * scale, CROP_SIDE * scale).float()
            for image, scale in zip(frame, scales, strict=True)
        )
    )


def augment_crop(crop: Example) -> Example:
    """Return `crop` with a random rotation, reflection, channel order and contrast."""
    rot90_count, is_transposed = divmod(int(torch.randint(8, ())), 2)
    rgb, lidar_m, target_m = ((image.mT if is_transposed else image).rot90(rot90_count, (1, 2)) for image in crop)
    return Example(rgb[torch.randperm(3)] * (0.5 + torch.rand(3, 1, 1)), lidar_m, target_m)


def compute_loss(depth_m: Tensor, batch: Example) -> Tensor:
    """Return the L1 error of log depth, without each crop's median offset, which no local network can predict."""
    log_target = batch.target_m.where(batch.target_m > 0, torch.nan).log()
    log_lidar = upsample(batch.lidar_m.clamp_min(MIN_DEPTH_M), depth_m.shape[-2:]).log()
    offsets = (log_target - log_lidar)[..., ::3, ::3].flatten(1).nanmedian(1).values.nan_to_num()
    log_target = log_target - offsets[:, None, None, None]
    return ((depth_m.log() - log_target.nan_to_num()).abs() * (batch.target_m > 0)).mean()


def train_network(frames: Sequence[Example], step_count: int, seed: int = 0) -> GuidedUpsampler:
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)  # The softmax produces denormal weights, which are slow on a CPU.
    network = GuidedUpsampler()
    optimiser = torch.optim.AdamW(network.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, step_count, pct_start=0.15)
    for batch in islice(iter_batches(frames), step_count):
        optimiser.zero_grad()
        compute_loss(network(batch.rgb, batch.lidar_m), batch).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 0.03)
        optimiser.step()
        schedule.step()
    torch.set_flush_denormal(False)
    return network.requires_grad_(False)


def load_frames(uri: str) -> list[Example]:
    """Return evenly spaced frames, at up to 3 times the LiDAR's resolution but no more than the labels'."""
    short_side, long_side = sorted(splatlabel.LabelDataset(uri).size)
    scale = max(1, min(3, long_side // 256, short_side // 192))
    # The lowest threshold keeps the labels at depth edges, from which this network learns.
    dataset = splatlabel.LabelDataset(uri, size=(256 * scale, 192 * scale), min_confidence=1, normals=False)
    samples = (dataset[index] for index in range(0, len(dataset), 1 + len(dataset) // MAX_FRAME_COUNT))
    return [Example(sample["rgb"], sample["lidar_m"], sample["depth_m"]) for sample in samples]


def compute_l1_mm(frames: Sequence[Example], predict_depth_m: Callable[[Tensor, Tensor], Tensor]) -> float:
    errors_m = [
        (predict_depth_m(rgb[None], lidar_m[None])[0] - label_m)[label_m > 0] for rgb, lidar_m, label_m in frames
    ]
    return 1000 * torch.cat(errors_m).abs().mean().item()


def main(uri: str, step_count: str = "500") -> None:
    frames = load_frames(uri)
    training_count = len(frames) * 4 // 5
    network = train_network(frames[:training_count], int(step_count))
    held_out = frames[training_count:]
    lidar_mm = compute_l1_mm(held_out, lambda rgb, lidar_m: upsample(lidar_m, rgb.shape[-2:]))
    print(f"L1 on {len(held_out)} held-out frames: {compute_l1_mm(held_out, network):.1f} mm")
    print(f"L1 of bilinear LiDAR: {lidar_mm:.1f} mm")


if __name__ == "__main__":
    main(*sys.argv[1:])
