"""An export's content digest, which detects edits, and its sketches, which identify the capture across edits."""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from splatlabel.common.pipeline.records import hash_json
from splatlabel.common.storage.checksums import compute_file_crc32
from splatlabel.stages.ingest.capture import Capture, CaptureFrame, IntrinsicsFile
from splatlabel.stages.ingest.directory import File
from splatlabel.stages.ingest.mask_files import list_mask_files

SKETCH_SIZE = 256
MIN_SHARED_FRACTION = 0.5
"""Two exports are versions of one capture if they share this fraction of the shorter one's colour or depth images."""
_MAX_BUFFERED_BYTES = 16 << 20
_LOCATION_PROPERTIES = ("split",)
"""These derive from the export's path, and moving an export must not change its digest."""

type Sketches = dict[str, list[int]]
"""Bottom-k MinHash sketches of file checksums, by image stream."""


class CaptureContent(NamedTuple):
    digest: str
    sketches: Sketches


def hash_capture(capture: Capture, download_directory: Path) -> CaptureContent:
    """Hash the parsed metadata of `capture` and every file that it references. Large downloads are cached."""

    def compute_checksum(file: File) -> int:
        return compute_file_crc32(file.store, file.name, download_directory if is_large(file) else None)

    def is_large(file: File) -> bool:
        return file is capture.video_file or file.size > _MAX_BUFFERED_BYTES

    frames = capture.frames
    streams: dict[str, list[File | int | None]] = {
        "colour": [capture.video_file, *(frame.colour for frame in frames)],
        "depth": [frame.depth and frame.depth.stored_file for frame in frames],
        "confidence": [frame.confidence for frame in frames],
        "intrinsics": [_get_intrinsics_file(frame) for frame in frames],
        "laser": [file for _, file in capture.laser_files],
    }
    metadata = _describe_metadata(capture)
    # These are added only where they apply, so that the digest of any other export is stable.
    if mask_files := list_mask_files(capture.directory):
        streams["masks"] = [*mask_files]
        metadata.append([file.name.lower() for file in mask_files])
    if any(frame.static_mask for frame in frames):
        streams["static_masks"] = [frame.static_mask for frame in frames]
    if capture.depth_units_per_metre or capture.depth_intrinsics:
        metadata.append([capture.depth_units_per_metre, capture.depth_intrinsics])
    files = list(dict.fromkeys(file for stream in streams.values() for file in stream if isinstance(file, File)))
    checksums = dict(zip(files, capture.directory.map_concurrently(compute_checksum, files), strict=True))
    signatures = {
        name: [(file.size, checksums[file]) if isinstance(file, File) else file for file in stream]
        for name, stream in streams.items()
    }
    # Confidence is not sketched, because it has few values and so can be identical in unrelated captures.
    sketches = {
        name: compute_sketch(checksums[file] for file in dict.fromkeys(streams[name]) if isinstance(file, File))
        for name in ("colour", "depth")
    }
    return CaptureContent(hash_json([metadata, signatures]), sketches)


def compute_sketch(checksums: Iterable[int]) -> list[int]:
    """Return the `SKETCH_SIZE` smallest unique `checksums`. An image that repeats is blank, and identifies nothing."""
    return sorted(checksum for checksum, count in Counter(checksums).items() if count == 1)[:SKETCH_SIZE]


def is_same_capture(first: Mapping[str, list[int]], second: Mapping[str, list[int]]) -> bool:
    """Return whether the sketches of any stream overlap by `MIN_SHARED_FRACTION`."""
    return any(_estimate_overlap(first[name], second[name]) >= MIN_SHARED_FRACTION for name in first if name in second)


def _estimate_overlap(first: list[int], second: list[int]) -> float:
    """Estimate the overlap coefficient, which unlike the Jaccard index stays 1 when frames are trimmed."""
    # Both sketches contain every checksum up to this limit, so they are samples at the same rate.
    limit = min((sketch[-1] for sketch in (first, second) if len(sketch) == SKETCH_SIZE), default=2**32)
    first_sample, second_sample = ({value for value in sketch if value <= limit} for sketch in (first, second))
    return len(first_sample & second_sample) / max(1, min(len(first_sample), len(second_sample)))


def _get_intrinsics_file(frame: CaptureFrame) -> File | None:
    return frame.intrinsics.file if isinstance(frame.intrinsics, IntrinsicsFile) else None


def _describe_metadata(capture: Capture) -> list[object]:
    """Return the parsed values that reach the layers. Reformatting their file is therefore not an edit."""
    frames = [
        (
            frame.name,
            frame.time_s,
            zlib.crc32(frame.world_from_camera.tobytes()) if frame.is_tracked else None,
            None if isinstance(frame.intrinsics, IntrinsicsFile) else frame.intrinsics,
        )
        for frame in capture.frames
    ]
    return [
        capture.kind,
        frames,
        [time_s for time_s, _ in capture.laser_files],
        None if capture.world_up is None else capture.world_up.tolist(),
        capture.colour_size,
        capture.has_black_border,
        {name: str(value) for name, value in capture.properties.items() if name not in _LOCATION_PROPERTIES},
        capture.flags,
    ]
