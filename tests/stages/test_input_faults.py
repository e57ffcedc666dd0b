"""Exports and lists with a small fault, which has to be either corrected or named."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from splatlabel.common.errors import InputError
from splatlabel.common.image import codecs
from splatlabel.common.pipeline.segment_ids import read_segment_list
from splatlabel.common.storage.store import Store
from splatlabel.discovery.sources import discover_sources
from splatlabel.stages.ingest import images
from splatlabel.stages.ingest.directory import Directory
from splatlabel.stages.ingest.frames import CaptureDecoder
from splatlabel.stages.ingest.readers import read_segment_capture
from splatlabel.stages.ingest.video_stream import build_encoded_video
from splatlabel.stages.ingest.video_timestamps import match_timestamps
from tests.support import exports
from tests.support.export_files import write_video
from tests.support.runs import QUICK_OPTIONS

TICKS = np.cumsum(np.random.default_rng(1).choice([1, 2], 160, p=[0.7, 0.3]))
"""Real-time timestamps at 60 Hz, of a tracker that skips frames."""


def read_capture(path):
    (source,) = discover_sources(str(path), [])
    return read_segment_capture(source)


def map_depths(scene, function):
    return replace(scene, lidars=[replace(lidar, depth_m=function(lidar.depth_m)) for lidar in scene.lidars])


@pytest.mark.parametrize(
    "video_rows",
    [np.delete(np.arange(2, 152), 120), np.arange(2, 150), np.arange(2, 153), np.arange(152), range(5, 152)],
)
def test_matches_real_time_video_with_missing_or_surplus_frames(video_rows):
    numbers = np.delete(np.arange(150), 40)  # one row is unreadable
    (assignment,) = match_timestamps(TICKS[video_rows] / 60, 5000 + TICKS[numbers + 2] / 60, numbers)
    np.testing.assert_array_equal(assignment, np.array(video_rows) - 2)


@pytest.mark.parametrize("counter", [np.arange(150), np.delete(np.arange(150), 70)])
def test_does_not_match_frame_counter_to_real_time(counter):
    assert match_timestamps(counter / 60, TICKS[:150] / 60, np.arange(150)) == []


def test_stray_row_without_video_frame_is_skipped(scene, tmp_path):
    directory = exports.write_stray(tmp_path / "scan", replace(scene, times_s=(TICKS[:24] / 60).tolist()))
    rows = np.delete(np.arange(24), 20)
    write_video(directory / "rgb.mp4", [scene.rgbs[row] for row in rows], ticks=(TICKS[rows] - TICKS[0] - 1).tolist())
    capture = read_capture(directory)
    video = build_encoded_video(CaptureDecoder(capture, tmp_path), crf=40)
    assert [int(video.frame_names[sample.time_ns]) for sample in video.samples] == rows.tolist()
    assert [frame.name for frame in capture.dropped_frames.causes] == ["000020"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("invalid_value", [0, 65535])
def test_invalid_depth_is_a_hole(tmp_path, invalid_value):
    is_valid = np.tri(48, 64, dtype=bool)
    (tmp_path / "0.png").write_bytes(codecs.encode_png(np.where(is_valid, 1500, invalid_value).astype(np.uint16)))
    file = Directory(Store(str(tmp_path))).require_file("0.png")
    lidar = images.read_lidar(file, None, (64, 48), np.inf, images.DepthUnit())
    np.testing.assert_array_equal(lidar.depth_m, 1.5 * is_valid)
    np.testing.assert_array_equal(lidar.confidence, 2 * is_valid)


def test_sparse_depth_is_named_as_the_cause(scene, cli, tmp_path):
    rng = np.random.default_rng(0)
    sparse_scene = map_depths(scene, lambda depth_m: depth_m * (rng.random(depth_m.shape) < 0.05))
    directory = exports.write_plain(tmp_path / "scan", sparse_scene)
    cli("stage", "ingest", directory, "--out", tmp_path / "out", *QUICK_OPTIONS).assert_input_error("too sparse: 5%")


def test_wrong_depth_unit_names_the_setting_that_corrects_it(scene, cli, run_selection, tmp_path):
    directory = exports.write_plain(tmp_path / "scan", map_depths(scene, lambda depth_m: depth_m * 6.5535))
    setting = "ingest.depth_units_per_metre=6553.5"
    cli("stage", "ingest", directory, "--out", tmp_path / "out", *QUICK_OPTIONS).assert_input_error("6.55", setting)
    assert len(run_selection(directory, "--set", setting).load_selected_frames()) == 24


def test_polycam_reports_fallback_to_uncorrected_poses(get_export_path, cli, tmp_path):
    directory = shutil.copytree(get_export_path("polycam"), tmp_path / "scan")
    assert not read_capture(directory).notices
    for path in sorted(directory.glob("keyframes/corrected_images/*"))[:3]:
        path.unlink()
    result = cli("stage", "ingest", directory, "--out", tmp_path / "out", *QUICK_OPTIONS)
    assert "uncorrected poses used, as 21 of 24 frames are corrected" in result.err


def test_listing_omits_fifos_but_not_linked_files(tmp_path):
    os.mkfifo(tmp_path / "0.png")
    (tmp_path / "1.png").symlink_to(tmp_path / "0.png")
    (tmp_path / "2.png").write_bytes(b"12")
    (tmp_path / "3.png").symlink_to(tmp_path / "2.png")
    assert Store(str(tmp_path)).list_entries() == {"2.png": 2, "3.png": 2}


def test_search_names_its_depth_limit(get_export_path, tmp_path):
    shutil.copytree(get_export_path("plain"), tmp_path / "1/2/3/4/5/6/7/8")
    with pytest.raises(InputError, match="5/6: the search stops here, at the limit of 6 levels"):
        discover_sources(str(tmp_path), [])
    assert len(discover_sources(str(tmp_path / "1/2"), [])) == 1


@pytest.mark.parametrize(
    "content",
    [
        "segment,frames\na,10\nb,20\nTotal,30\n",
        "note;segment\n;a\n;b\nGrand total:;2\n",
        'segment,note\na,"first line\nsecond"\nb,\n',
        '"a\nnote";segment\n"1,\n2";a\n;b',
    ],
)
def test_segment_list_has_only_the_ids(tmp_path, content):
    (tmp_path / "list.csv").write_text(content)
    assert read_segment_list(tmp_path / "list.csv") == ["a", "b"]


@pytest.mark.parametrize("content", ['segment\n"a\nb"\n', 'segment,note\na,"unclosed\nb,\nc,\n'])
def test_segment_list_error_names_the_line(tmp_path, content):
    (tmp_path / "list.csv").write_text(content)
    with pytest.raises(InputError, match="line 2"):
        read_segment_list(tmp_path / "list.csv")
