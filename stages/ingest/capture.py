"""The result of every reader. Poses are camera-to-world, with OpenCV camera axes, in metres."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from splatlabel.common.array_types import Float64Array
from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import hash_json
from splatlabel.common.scan.source import APP_SUBDIRECTORY_NAMES, Source
from splatlabel.common.storage.archive import is_archive
from splatlabel.stages.ingest.directory import REEXPORT_REMEDY, Directory, File

MAX_FRAMES = 250_000
MAX_DURATION_S = 86_400
_MAX_DROPPED_FRACTION = 0.1
_MIN_DROP_LIMIT = 2
_MAX_SLUG_LENGTH = 48

type Intrinsics = Sequence[float]
"""fx, fy, cx and cy of the colour image, in pixels."""


@dataclass(frozen=True)
class IntrinsicsFile:
    """Intrinsics in a separate file, which discovery should not read."""

    file: File
    parse: Callable[[bytes], Intrinsics]

    def read_intrinsics(self) -> Intrinsics:
        return self.file.read(self.parse)


@dataclass(frozen=True, kw_only=True, eq=False)
class CaptureFrame:
    """One timestamp of a capture. Any of its images can be absent."""

    name: str
    """The frame's name in the export."""
    time_s: float
    world_from_camera: Float64Array
    intrinsics: Intrinsics | IntrinsicsFile
    colour: File | int | None
    """An image file, or a frame number in `Capture.video_file`."""
    depth: File | None
    confidence: File | None = None
    static_mask: File | None = None
    """A mask that the format defines to be 0 on the pixels to ignore."""

    @property
    def is_tracked(self) -> bool:
        return bool(np.isfinite(self.world_from_camera).all())


class DroppedFrames:
    """The missing or unreadable frames of an export. A few are skipped; more raise an `InputError`."""

    def __init__(self, directory: Directory, frame_count: int) -> None:
        if frame_count > MAX_FRAMES:
            cause = f"{directory.url}: it has {frame_count:,} frames, and the limit is {MAX_FRAMES:,}"
            raise InputError(cause, "split the capture")
        self._directory = directory
        self._frame_count = frame_count
        self.causes: dict[Hashable, str] = {}
        """The cause of each dropped frame's first error."""

    def add_frame(self, frame_key: Hashable, error: InputError) -> None:
        self.causes.setdefault(frame_key, error.cause)
        self.check_drop_count(len(self.causes), error)

    def check_drop_count(self, drop_count: int, example_error: InputError) -> None:
        """Raise an error that quotes `example_error` if `drop_count` exceeds the limit."""
        limit = min(max(_MIN_DROP_LIMIT, _MAX_DROPPED_FRACTION * self._frame_count), self._frame_count - 1)
        if drop_count > limit:
            extent = f"{drop_count} or more of the {self._frame_count} frames of {self._directory.url} are unusable"
            raise InputError(f"{example_error.cause}, and {extent}", REEXPORT_REMEDY) from example_error

    def expect_file(self, frame_key: Hashable, file: File | None, expected_key: str) -> File | None:
        """Return `file`. If it is None, count the frame as dropped because `expected_key` is missing."""
        if file is None:
            cause = f"{self._directory.store.get_url(expected_key)}: it is missing"
            self.add_frame(frame_key, InputError(cause, REEXPORT_REMEDY))
        return file

    def filter_failures[R](self, results: Iterable[tuple[Hashable, R | InputError]]) -> Iterator[R]:
        """Yield the successful results, and count the frame of each error as dropped."""
        for frame_key, result in results:
            if isinstance(result, InputError):
                self.add_frame(frame_key, result)
            else:
                yield result

    def read_frames[T: Hashable, R](self, read_frame: Callable[[T], R], frame_keys: Iterable[T]) -> list[R]:
        """Return `read_frame` of each key, and count those for which it raises an `InputError` as dropped."""
        results = self._directory.map_concurrently(lambda key: (key, catch_input_error(read_frame, key)), frame_keys)
        return list(self.filter_failures(results))


def catch_input_error[T, R](function: Callable[[T], R], argument: T) -> R | InputError:
    try:
        return function(argument)
    except InputError as error:
        return error


@dataclass(kw_only=True, eq=False)
class Capture:
    """An export's frames and metadata. No image has been decoded yet."""

    kind: str
    """The format's name, which is stored as `Source.kind`. `corpus`, `scan` and `catalog` are reserved."""
    directory: Directory
    frames: list[CaptureFrame]
    dropped_frames: DroppedFrames
    world_up: Float64Array | None
    """None if the export does not specify it."""
    colour_size: tuple[int, int] | None = None
    """Width and height, if the export specifies them."""
    principal_point_tolerance: float = 0.06
    """Maximum offset from the image centre, as a fraction of the image size. An iPhone's is at most about 0.02."""
    sensor_range_m: float = 5.0
    """Without confidence images, greater depths get confidence 0. An iPhone extrapolates beyond its LiDAR's 5 m."""
    depth_units_per_metre: float | None = None
    """The unit of integer depth images. None means millimetres."""
    depth_intrinsics: Intrinsics | None = None
    """In pixels of the depth images, if their field of view can differ from the colour images'."""
    video_file: File | None = None
    laser_files: Sequence[tuple[float, File]] = ()
    """Timestamp in seconds and file of each ground-truth depth image."""
    has_black_border: bool = False
    properties: Mapping[str, object] = field(default_factory=dict)
    flags: Sequence[str] = ()
    notices: Sequence[str] = ()
    """The reader's assumptions and omissions, for the stage's summary."""
    has_generic_name: bool = False
    """Whether every scan of the dataset has this directory name, so that the segment id needs the parent's too."""
    salt: bytes = b""
    """Hashed into the segment id, to distinguish captures that could have the same name and poses."""

    def __post_init__(self) -> None:
        frame_by_time = {frame.time_s: frame for frame in self.frames}
        for frame in self.frames:
            if frame_by_time[frame.time_s] is not frame:
                cause = f"{frame.name} has a duplicate timestamp, possibly rounded by a spreadsheet"
                self.dropped_frames.add_frame(frame, self.make_error(cause, REEXPORT_REMEDY))
        self.frames = sorted(frame_by_time.values(), key=lambda frame: frame.time_s)
        if not any(frame.is_tracked for frame in self.frames):
            raise self.make_error("no frame has a pose", "scan with the LiDAR of an iPhone Pro or iPad Pro")
        if not any(frame.colour is not None and frame.depth and frame.is_tracked for frame in self.frames):
            raise self.make_error("no frame has all of colour, depth and a pose", "copy the whole export again")
        if not self.frames[-1].time_s - self.frames[0].time_s <= MAX_DURATION_S:
            raise self.make_error(f"its timestamps span more than {MAX_DURATION_S:,} s", "give them in seconds")

    def make_error(self, cause: str, remedy: str) -> InputError:
        return InputError(f"{self.directory.url}: {cause}", remedy)

    def to_source(self) -> Source:
        """Return the `Source`. Apps reuse directory names, so the segment id ends in a hash of the poses."""
        poses = np.array([frame.world_from_camera for frame in self.frames if frame.is_tracked])
        pose_hash = hashlib.sha256(poses.tobytes() + self.salt).hexdigest()
        frame_signatures = [_get_frame_signature(frame) for frame in self.frames]
        laser_sizes = [file.size for _, file in self.laser_files]
        slug = make_qualified_slug(self.directory.url) if self.has_generic_name else make_slug(self.directory.url)
        return Source(
            kind=self.kind,
            uri=self.directory.url,
            segment=f"{slug}-{pose_hash[:8]}",
            content_id=hash_json([pose_hash, frame_signatures, _get_file_signature(self.video_file), laser_sizes]),
        )


def _get_frame_signature(frame: CaptureFrame) -> list[object]:
    intrinsics = None if isinstance(frame.intrinsics, IntrinsicsFile) else frame.intrinsics
    return [frame.time_s, intrinsics, *map(_get_file_signature, (frame.colour, frame.depth, frame.confidence))]


def _get_file_signature(file: File | int | None) -> int | None:
    """Return a file's size. A video frame number or None is its own signature."""
    return file.size if isinstance(file, File) else file


def make_slug(url: str) -> str:
    """Return the capture's name in the characters of a segment id. An archive and its extracted directory match."""
    *_, parent_name, name = f"/{url}".split("/")
    if name.lower() in APP_SUBDIRECTORY_NAMES:
        name = parent_name
    if is_archive(name):
        name = name.rpartition(".")[0]
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_]+", "-", ascii_name).strip("-_")[:_MAX_SLUG_LENGTH] or "scan"


def make_qualified_slug(url: str) -> str:
    """Return the slug of the directory's parent, followed by its own. Both can be the same archive's."""
    slugs = list(dict.fromkeys(map(make_slug, url.split("/")[-3:])))
    return "-".join(slugs[-2:])


def get_matrix_intrinsics(camera_matrix: Sequence[float]) -> Intrinsics:
    """Return fx, fy, cx and cy from the nine values of a row-major camera matrix."""
    fx, _, cx, _, fy, cy, *_ = camera_matrix
    return [fx, fy, cx, cy]


def make_missing_depth_error(directory: Directory, file_pattern: str, remedy: str) -> InputError:
    return InputError(f"{directory.url}: it has no depth ({file_pattern})", f"{remedy}, and copy the whole export")
