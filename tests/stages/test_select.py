"""Frame scoring and selection."""

import cv2
import numpy as np
import pytest

from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from splatlabel.stages.select import SelectSettings, frame_scoring

SETTINGS = SelectSettings()
NS_PER_SECOND = 10**9


def make_times_ns(rate_hz, duration_s):
    return (np.arange(rate_hz * duration_s) * NS_PER_SECOND / rate_hz).astype(np.int64)


def get_reasons_at_10_hz(scores):
    return frame_scoring.get_rejection_reasons(make_times_ns(10, 10)[: len(scores)], scores, SETTINGS)


@pytest.fixture(scope="module")
def sharp_grey():
    return cv2.cvtColor(Rig(Simulation(size=640)).render_wide(1.0), cv2.COLOR_RGB2GRAY)


def test_window_has_six_frames_at_60_hz_despite_timestamp_jitter():
    times_ns = make_times_ns(60, 100) + np.random.default_rng(0).integers(-(10**6), 10**6, 6000)
    np.testing.assert_array_equal(frame_scoring.compute_window_indices(times_ns, 0.1), np.arange(6000) // 6)


def test_sharpness_is_laplacian_variance_regardless_of_resolution_and_orientation():
    grey = np.random.default_rng(0).integers(0, 256, (480, 640), np.uint8)
    levels = grey.astype(float)
    laplacian = levels[:-2, 1:-1] + levels[2:, 1:-1] + levels[1:-1, :-2] + levels[1:-1, 2:] - 4 * levels[1:-1, 1:-1]
    for image in (grey, np.kron(grey, np.ones((3, 3), np.uint8)), np.ascontiguousarray(grey.T)):
        score = frame_scoring.score_frame(image)
        assert score.sharpness == pytest.approx(laplacian.var())
        assert score.texture == pytest.approx(levels.std())


def test_rejects_blurred_and_textureless_frames_with_reason(sharp_grey):
    images = [sharp_grey, cv2.blur(sharp_grey, (9, 9)), sharp_grey, np.full_like(sharp_grey, 90), sharp_grey]
    reasons = get_reasons_at_10_hz([frame_scoring.score_frame(image) for image in images])
    assert reasons == [None, "blurred", None, "no_texture", None]


def test_relative_threshold_rejects_transient_blur_but_not_a_low_detail_scene():
    sharpness = [5000] * 20 + [900] + [5000] * 20 + [60] * 40
    reasons = get_reasons_at_10_hz([frame_scoring.FrameScore(value, texture=40) for value in sharpness])
    assert [index for index, reason in enumerate(reasons) if reason] == [20]


def test_absolute_threshold_rejects_persistent_blur_but_not_low_contrast(sharp_grey):
    dim_score = frame_scoring.score_frame(sharp_grey // 3)
    blurred_score = frame_scoring.score_frame(cv2.blur(sharp_grey, (13, 13)))
    assert dim_score.sharpness < SETTINGS.min_sharpness
    assert get_reasons_at_10_hz([dim_score] * 10) == [None] * 10
    assert get_reasons_at_10_hz([blurred_score] * 10) == ["blurred"] * 10


def test_min_frame_count_depends_on_frame_rate_unless_set():
    counts = [frame_scoring.get_min_frame_count(make_times_ns(rate_hz, 10), SETTINGS) for rate_hz in (60, 10, 2)]
    assert counts == [200, 200, 12]
    assert frame_scoring.get_min_frame_count(make_times_ns(60, 10), SelectSettings(min_frames=20)) == 20


def test_holds_out_half_second_intervals_away_from_both_ends():
    times_ns = make_times_ns(10, 23)
    span_ns = (0, times_ns[-1])
    mask = frame_scoring.compute_held_out_mask(times_ns, span_ns, every_s=5)
    assert np.flatnonzero(mask).tolist() == [start + offset for start in (25, 75, 125, 175) for offset in range(5)]
    assert not frame_scoring.compute_held_out_mask(times_ns, span_ns, every_s=0).any()
