"""Mutation fuzzing: reading corrupt input returns valid data or raises an `InputError`."""

import os
import re
import shutil

import numpy as np
import pytest

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.segment_ids import read_segment_list
from splatlabel.common.storage.archive import open_uri
from splatlabel.config import settings
from splatlabel.discovery import sources
from splatlabel.stages.ingest.capture import catch_input_error
from splatlabel.stages.ingest.directory import Directory
from splatlabel.stages.ingest.frames import CaptureDecoder
from splatlabel.stages.ingest.readers import find_reader
from splatlabel.stages.ingest.video_stream import build_encoded_video
from tests.support import dataset_exports, exports
from tests.support.archives import write_zip_archive

ROUND_COUNT = int(os.environ.get("FUZZ_ROUNDS", 40))
INVALID_NUMBERS = [
    b"nan",
    b"1e999",
    b"-1e308",
    b"9" * 5000,
    b"-1",
    b"0",
    b"",
    b"null",
    b"[" * 3000,
    b'"',
    b"\xc2\xb2",
    b"1e-320",
]


def mutate_bytes(content, rng):
    start, end = sorted(rng.integers(0, len(content) + 1, 2) // rng.choice([1, 20]))
    numbers = list(re.finditer(rb"-?\d[\d.e-]*", content[:5000]))
    match rng.integers(6):
        case 0:
            return content[:start]
        case 1:
            return content[:start] + content[end:]
        case 2:
            return content[:end] + content[start:]
        case 3 | 4 if numbers:
            number = numbers[rng.integers(len(numbers))]
            return (
                content[: number.start()]
                + INVALID_NUMBERS[rng.integers(len(INVALID_NUMBERS))]
                + content[number.end() :]
            )
        case _:
            return content[:start] + rng.bytes(4) + content[start + 4 :]


def decode_exports(path, scratch_directory):
    """Decode and validate everything that `ingest` reads under `path`, and return the number of depth frames."""
    shutil.rmtree(scratch_directory, ignore_errors=True)
    depth_frame_count = 0
    for source in sources.discover_sources(str(path), []):
        directory = Directory(open_uri(source.uri))
        decoder = CaptureDecoder(find_reader(directory).read_capture(directory), scratch_directory)
        video = build_encoded_video(decoder, 40)
        images = list(video.samples if video.is_passthrough else decoder.iter_colour_images(decoder.image_frames))
        assert images or not decoder.image_frames
        for camera in decoder.cameras.values():
            assert np.linalg.det(camera.world_from_camera) == pytest.approx(1, abs=0.05)
            assert np.isfinite(camera.pinhole.to_matrix()).all()
        for _, lidar in decoder.iter_lidar_images():
            assert np.isfinite(lidar.depth_m).all()
            assert lidar.confidence.max() <= 2
            depth_frame_count += 1
    return depth_frame_count


@pytest.fixture(scope="module")
def short_scene():
    return exports.create_scene(frame_count=5, size=128)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("stray", "odometry.csv"),
        ("stray", "rgb.mp4"),
        ("stray", "*2.png"),
        ("stray-2021", "*.csv"),
        ("stray-2021", "*2.npy"),
        ("polycam", "corrected_cameras/*"),
        ("record3d-exr", "metadata.json"),
        ("record3d-exr", "2.*"),
        ("r3d", "*.r3d"),
        ("unpacked-r3d", "2.[cd]*"),
        ("scannerapp", "frame_*.json"),
        ("arkitscenes", "*.traj"),
        ("arkitscenes", "vga*/*.pincam"),
        ("plain", "poses.csv"),
        ("zipped", "*.zip"),
        ("nerfstudio", "transforms.json"),
        ("tum", "*.txt"),
        ("scannet", "*.txt"),
        ("replica", "traj.txt"),
        ("scannetpp-extracted", "*.json"),
    ],
)
def test_corrupt_file_is_skipped_or_rejected(short_scene, tmp_path, name, pattern):
    root = tmp_path / "scans"
    rng = np.random.default_rng(list(name.encode()))
    if name == "zipped":
        root.mkdir()
        write_zip_archive(exports.write_plain(tmp_path / "plain", short_scene), root / "scan.zip")
    elif name == "unpacked-r3d":
        shutil.unpack_archive(exports.write_record3d(tmp_path / "scan", short_scene), root / "scan", "zip")
    elif name in dataset_exports.WRITERS:
        dataset_exports.WRITERS[name](root / "scan", short_scene)
    else:
        exports.FORMATS[name].write(root / "scan", short_scene)
    assert decode_exports(root, tmp_path / "scratch") == 5
    files = sorted(root.rglob(pattern))
    for _ in range(ROUND_COUNT):
        path = files[rng.integers(len(files))]
        content = path.read_bytes()
        path.write_bytes(mutate_bytes(content, rng))
        try:
            assert decode_exports(root, tmp_path / "scratch") <= 10
        except InputError as error:
            assert error.cause.startswith(str(root))
            assert error.remedy
        path.write_bytes(content)


def parse_mutations(parse_file, path, content):
    """Return the results of `parse_file` for the mutations of `content` that it accepts, and its errors."""
    rng = np.random.default_rng(0)
    results = []
    errors = []
    for _ in range(10 * ROUND_COUNT):
        path.write_bytes(mutate_bytes(content, rng))
        result = catch_input_error(parse_file, path)
        (errors if isinstance(result, InputError) else results).append(result)
    return results, errors


def test_corrupt_settings_file_is_validated_or_rejected(tmp_path):
    def parse_settings(path):
        return settings.resolve_settings("offline", settings.read_overrides(path, []))

    content = b"[fit]\nsteps = 500\n[select]\nwindow_s = 0.5\n"
    results, errors = parse_mutations(parse_settings, tmp_path / "settings.toml", content)
    assert errors
    assert any(result["fit"].steps == 500 for result in results)
    for result in results:
        assert result["fit"].steps >= 0
        assert 0 < result["select"].window_s < np.inf


def test_corrupt_segment_list_is_validated_or_rejected(tmp_path):
    path = tmp_path / "segments.csv"
    content = b'note;"segment"\r\na/b;41048190\r\nc/d;kitchen-3f9a07c1\r\n'
    results, errors = parse_mutations(read_segment_list, path, content)
    assert errors
    assert ["41048190", "kitchen-3f9a07c1"] in results
    for segment_ids in results:
        assert segment_ids
        assert not any("/" in segment for segment in segment_ids)
    for error in errors:
        assert error.cause.startswith(str(path))
        assert error.remedy
