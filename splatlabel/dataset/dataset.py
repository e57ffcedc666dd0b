"""The labels as a PyTorch dataset."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import batched
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
from torch.utils.data import Dataset, get_worker_info

from splatlabel.common import allocator
from splatlabel.common.array_types import Float64Array, Int64Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError
from splatlabel.common.image import codecs
from splatlabel.common.layers import index
from splatlabel.common.layers.filters import (
    MOTION_MASK_MISSING,
    Exclusion,
    ExclusionReason,
    ScanFilter,
    ScanSelection,
    ScoreCondition,
    Split,
    format_exclusions,
    validate_choice,
)
from splatlabel.common.progress import log
from splatlabel.common.storage.store import Store
from splatlabel.dataset import promptda_input, sizes
from splatlabel.dataset.arguments import convert_to_list, resolve_segment_ids, validate_min_confidence
from splatlabel.dataset.frame import (
    TARGET_IMAGES,
    CameraName,
    FrameLocation,
    LabelledFrame,
    LabelTarget,
    decode_frame,
    get_series,
    has_images,
    read_blobs,
)
from splatlabel.dataset.index_loader import iter_selected_scans
from splatlabel.dataset.sample import Sample, convert_to_tensor, make_sample
from splatlabel.dataset.transforms import crop_and_resize_frame

_INPUT_IMAGES = {
    "rgb+lidar": ("rgb", "lidar", "lidar_confidence"),
    "promptda": ("rgb", "lidar", "lidar_confidence"),
    "rgb": ("rgb",),
    "lidar": ("lidar", "lidar_confidence"),
}
_FRAMES_FILTERED = Exclusion(
    ExclusionReason.FRAMES_FILTERED, "without a frame that passes min_sharpness and min_trusted_share"
)


class _ScanFrames(NamedTuple):
    """The frames that one scan contributes."""

    segment: str
    layers: dict[str, str]
    rows: index.IndexRows
    world_up: Float64Array


class LabelDataset(Dataset[Sample]):
    """The frames of a store's labelled scans, read directly from the layers with random access.

    Args:
        uri: The `out` of a run: a directory or an `s3://` URI.
        camera: Only the wide camera has LiDAR, per-frame depth and laser depth.
        input: The input images. `auto` is all that the camera has. `promptda` is exactly what the `depth` stage gives
            to that network: upright and uncropped, with the prompt.
        network_size: With `input="promptda"`, the long side of the frames, as in the setting `depth.network_size`.
        target: The source of the depth label. Frames without it are excluded.
        normals: Whether the samples have normals, which are half of their bytes.
        split: The corpus's official split. Other scans are split by a hash of their visit, or else of their id.
        val_share: The fraction of those other visits or scans that goes to `val`.
        segments: Only these scans: ids, or the `Path` of a segment list.
        where: Conditions on a scan's scores, such as `"held_out_lidar.splat_median_mm < 10"`.
        allow_flags: Also use scans with these flags. `all` allows every flag.
        min_sharpness: Exclude frames with a lower variance of the Laplacian.
        min_confidence: Mask pixels with a lower confidence. 0 keeps every label.
        exclude_moving: Also mask the pixels in the motion mask, and exclude scans that have no motion mask.
        min_trusted_share: Exclude frames in which a smaller fraction of the pixels has a confidence of 128 or more.
        size: Width and height of every sample. `auto` is the most common size, and `native` does not resize.
        allow_upsampling: Accept a `size` or `network_size` that is larger than a scan's labels.
        turn: Rotate a frame by 90 degrees if its orientation differs from that of `size`, instead of only cropping it.
        transform: Maps each sample to the one that is returned. It runs in the worker process.
        rank: Which of `world_size` disjoint shards of equal length to keep. `DistributedSampler` needs neither.
    """

    def __init__(
        self,
        uri: str | os.PathLike[str],
        *,
        camera: CameraName = "wide",
        input: Literal["auto", "rgb+lidar", "rgb", "lidar", "promptda"] = "auto",
        network_size: int | None = None,
        target: LabelTarget = "splat",
        normals: bool = True,
        split: Split = "all",
        val_share: float = 0.1,
        segments: Sequence[str] | Path | None = None,
        where: Sequence[str] | None = None,
        allow_flags: Sequence[str] | None = None,
        min_sharpness: float = 0.0,
        min_confidence: int = index.DEFAULT_MIN_CONFIDENCE,
        exclude_moving: bool = False,
        min_trusted_share: float = 0.05,
        size: tuple[int, int] | Literal["auto", "native"] = "auto",
        allow_upsampling: bool = False,
        turn: bool = True,
        transform: Callable[[Sample], Sample] | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        store = Store(os.fspath(uri))
        series = get_series(camera, target)
        validate_min_confidence(min_confidence)
        if exclude_moving and target == "laser":
            raise InputError("exclude_moving=True: laser frames have no motion mask", "omit it, or use another target")
        _validate_rank(rank, world_size)
        requested_size = sizes.validate_size(size)
        self._network_size = sizes.resolve_network_size(input, network_size, requested_size)
        self._transform = transform
        self._uri = store.uri
        self._image_names = [*_get_input_images(input, camera), *TARGET_IMAGES[target]]
        if not normals and "normals" in self._image_names:
            self._image_names.remove("normals")
        self._with_normals = normals
        self._min_confidence = min_confidence
        self._exclude_moving = exclude_moving
        self._allow_rotation = turn
        self._target = target

        scan_filter = ScanFilter(
            split=split,
            val_fraction=val_share,
            conditions=[ScoreCondition.parse(text) for text in convert_to_list(where)],
            allow_flags=convert_to_list(allow_flags),
            allow_flags_option="allow_flags",
            require_motion_mask=exclude_moving,
        )
        selection = ScanSelection(scan_filter)
        target_missing = Exclusion(ExclusionReason.TARGET_MISSING, f"without a `{target}` label of the {camera} camera")
        empty_scans: dict[str, Exclusion] = {}
        self._scans: list[_ScanFrames] = []
        for segment, scan_index in iter_selected_scans(store, selection, resolve_segment_ids(segments)):
            rows = scan_index.rows.get(series, np.zeros(0, index.INDEX_ROW_DTYPE))
            has_target = has_images(rows, self._image_names)
            is_usable = has_target & (rows["sharpness"] >= min_sharpness) & (rows["trusted_share"] >= min_trusted_share)
            if is_usable.any():
                summary = scan_index.summary
                rows = rows if is_usable.all() else index.select_rows(rows, is_usable)
                self._scans.append(_ScanFrames(segment, summary.layers[series], rows, np.array(summary.world_up)))
            else:
                empty_scans[segment] = _FRAMES_FILTERED if has_target.any() else target_missing
        if not self._scans:
            raise InputError(
                f"{store.uri}: no frame is left: {format_exclusions(empty_scans)}",
                "relax the frame filters, or choose another target or camera",
            )
        if empty_scans:
            log.warning("left out %d scans: %s", len(empty_scans), format_exclusions(empty_scans))

        self._cumulative_counts = np.cumsum([len(scan.rows) for scan in self._scans], dtype=np.int64)
        frame_count = int(self._cumulative_counts[-1])
        if frame_count < world_size:
            raise InputError(
                f"{store.uri}: {frame_count} frames are too few for world_size={world_size}", "use fewer ranks"
            )
        self._global_indices = range(rank, frame_count - frame_count % world_size, world_size)

        self.segments: list[str] = [scan.segment for scan in self._scans]
        """The scans that contribute frames."""
        self.frame_counts: dict[str, int] = {scan.segment: len(scan.rows) for scan in self._scans}
        """Each scan's number of frames, over all ranks. Samples are in this order of scans, and then in time order."""
        self.splits: dict[str, Split] = {segment: selection.splits[segment] for segment in self.segments}
        """Each scan's split: `train` or `val`."""
        self.left_out: dict[str, str] = {
            segment: exclusion.description for segment, exclusion in (selection.exclusions | empty_scans).items()
        }
        """Why each of the other scans was excluded."""
        self.has_motion_mask: bool = _check_motion_masks(self._scans)
        """Whether the samples have the key `motion_mask`. To collate, either all of them have it or none does."""
        if self.has_motion_mask:
            self._image_names.append("motion")
        self.size: tuple[int, int] | None = None if isinstance(requested_size, str) else requested_size
        """Width and height of every sample, or None if each keeps its own shape."""
        label_sizes = {scan.segment: index.get_row_camera(scan.rows[0]).pinhole.size for scan in self._scans}
        if requested_size == "auto" and not self._network_size:
            self.size = sizes.find_most_common_size(label_sizes, self.frame_counts)
        if self.size and not allow_upsampling:
            sizes.check_upsampling(label_sizes, self.size, allow_rotation=turn, is_automatic=requested_size == "auto")
        if self._network_size and not allow_upsampling:
            sizes.check_network_size(label_sizes, self._network_size)

    def __len__(self) -> int:
        return len(self._global_indices)

    def __getitem__(self, sample_index: int) -> Sample:
        return self.__getitems__([sample_index])[0]

    def __getitems__(self, sample_indices: Sequence[int]) -> list[Sample]:
        """Return a batch's samples, with one batched read. `DataLoader` calls this."""
        is_worker = get_worker_info() is not None
        if is_worker:
            _configure_worker(os.getpid())
        frames = [self._find_frame(self._global_indices[sample_index]) for sample_index in sample_indices]
        locations = [FrameLocation(scan.segment, scan.layers, row) for scan, row in frames]
        blobs_per_frame = read_blobs(_open_store(self._uri, os.getpid()), locations, self._image_names)

        def decode_sample(frame_index: int) -> Sample:
            scan, row = frames[frame_index]
            frame = decode_frame(row, blobs_per_frame[frame_index], with_normals=self._with_normals)
            return self._prepare_sample(scan, frame)

        # The codecs release the GIL. A worker has one core, because the other workers use the rest.
        samples = list((map if is_worker or len(frames) == 1 else parallel_map)(decode_sample, range(len(frames))))
        return list(map(self._transform, samples)) if self._transform else samples

    def make_batches(self, batch_size: int, *, seed: int = 0) -> list[list[int]]:
        """Return shuffled batches of sample indices for `DataLoader`'s `batch_sampler`, each with samples of one shape.

        Every sample is in one batch, so the last batch of each shape may be smaller than `batch_size`.
        """
        if batch_size < 1:
            raise InputError(f"batch_size={batch_size} is not positive", "give 1 or more")
        rng = np.random.default_rng(seed)
        groups = (rng.permutation(indices).tolist() for indices in self._indices_by_shape)
        batches = [list(batch) for group in groups for batch in batched(group, batch_size)]
        return [batches[batch_index] for batch_index in rng.permutation(len(batches))]

    @cached_property
    def _indices_by_shape(self) -> list[Int64Array]:
        """The sample indices, partitioned so that the tensors of each part can be stacked."""
        if self.size:
            return [np.arange(len(self))]
        lidar_shapes = {scan.segment: self._read_lidar_shape(scan) for scan in self._scans}
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for sample_index, global_index in enumerate(self._global_indices):
            scan, row = self._find_frame(global_index)
            camera = index.get_row_camera(row)
            size = camera.pinhole.size
            lidar_shape = lidar_shapes[scan.segment]
            if self._network_size:
                size = promptda_input.compute_input_size(size, self._network_size)
                if camera.compute_upright_rot90_count(scan.world_up) % 2:
                    size = size[::-1]
                    lidar_shape = lidar_shape[::-1]
            groups[size, lidar_shape].append(sample_index)
        return list(map(np.array, groups.values()))

    def _read_lidar_shape(self, scan: _ScanFrames) -> tuple[int, ...]:
        """Return the shape of the scan's LiDAR frames, which the index does not have, or () if they are not read."""
        if "lidar" not in self._image_names:
            return ()
        location = FrameLocation(scan.segment, scan.layers, scan.rows[0])
        (blobs,) = read_blobs(_open_store(self._uri, os.getpid()), [location], ["lidar"])
        return codecs.decode_single_channel(blobs["lidar"]).shape

    def _prepare_sample(self, scan: _ScanFrames, frame: LabelledFrame) -> Sample:
        prompt_m = None
        if self._network_size:
            frame, prompt_m = promptda_input.make_promptda_input(frame, scan.world_up, self._network_size)
        elif self.size:
            frame = crop_and_resize_frame(frame, self.size, allow_rotation=self._allow_rotation)
        mask = frame.compute_trusted_mask(self._min_confidence)
        if self._exclude_moving:
            mask &= frame.compute_static_mask()
        sample = make_sample(scan.segment, frame, mask, self._target)
        if prompt_m is not None:
            sample["prompt_m"] = convert_to_tensor(prompt_m)
        return sample

    def _find_frame(self, global_index: int) -> tuple[_ScanFrames, np.void]:
        """Return the scan and the index row of a frame."""
        scan_number = int(np.searchsorted(self._cumulative_counts, global_index, "right"))
        scan = self._scans[scan_number]
        first_global_index = self._cumulative_counts[scan_number] - len(scan.rows)
        return scan, scan.rows[global_index - first_global_index]


@cache
def _configure_worker(_process_id: int) -> None:
    cv2.setNumThreads(0)  # The other workers use the other cores.
    allocator.configure_allocator()


@cache
def _open_store(uri: str, _process_id: int) -> Store:
    """Return one `Store` per process, because a connection does not survive a fork."""
    return Store(uri)


def _validate_rank(rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise InputError(
            f"rank={rank} is out of range", f"give one from 0 to world_size - 1, which is {world_size - 1}"
        )


def _get_input_images(input_name: str, camera: CameraName) -> tuple[str, ...]:
    if validate_choice("input", input_name, ["auto", *_INPUT_IMAGES]) == "auto":
        return _INPUT_IMAGES["rgb+lidar" if camera == "wide" else "rgb"]
    if camera != "wide" and input_name != "rgb":
        raise InputError(f"input={input_name!r}: only the wide camera has LiDAR", "use camera='wide' or input='rgb'")
    return _INPUT_IMAGES[input_name]


def _check_motion_masks(scans: Sequence[_ScanFrames]) -> bool:
    """Return whether all `scans` have a motion mask, and warn if only some do."""
    missing = {scan.segment: MOTION_MASK_MISSING for scan in scans if "motion" not in scan.layers}
    if 0 < len(missing) < len(scans):
        log.warning("no sample has `motion_mask`, because %s", format_exclusions(missing))
    return not missing
