"""`hf://` sources, against a mock Hub on loopback."""

import shutil
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from splatlabel.common.storage import hub_filesystem
from splatlabel.discovery import sources
from tests.support.corpus_v2 import CORPUS_OPTIONS, SEGMENT_ID, get_corpus_scene, prepare_layer_path
from tests.support.hub import start_mock_hub
from tests.support.runs import PipelineOutput

DATASET_URI = "hf://datasets/lab/scans"
REQUIRED_LAYERS = ["base", "calibration", "video_wide", "video_ultrawide"]


@pytest.fixture
def scene(tmp_path_factory):
    return get_corpus_scene(tmp_path_factory.getbasetemp())


@pytest.fixture
def retry_delays_s(monkeypatch):
    """Record the delay that `huggingface_hub` requests before each retry, without sleeping."""
    retry_delays_s = []
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=retry_delays_s.append))
    return retry_delays_s


@pytest.fixture
def hub(tmp_path, monkeypatch, retry_delays_s):
    (tmp_path / "hub").mkdir()
    hub_filesystem._PATH_INFO_CACHE.clear()
    with start_mock_hub(tmp_path / "hub") as server:
        overrides = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        # The library derives these constants from HF_ENDPOINT at import time.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        for name, value in {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, **overrides}.items():
            monkeypatch.setattr(constants, name, value)
        with _http.default_client_factory() as client:
            client.event_hooks["request"].append(partial(assert_request_targets_mock, server))
            monkeypatch.setattr(_http, "_GLOBAL_CLIENT", client)
            yield server


def assert_request_targets_mock(server, request):
    if not str(request.url).startswith(f"{server.url}/"):
        pytest.fail(f"{request.url} is not on the mock server")


def get_layer_keys(*layers):
    return sorted(f"{layer}/{SEGMENT_ID}.rrd" for layer in layers)


def test_retries_http_429_and_fetches_only_required_layers(scene, hub, retry_delays_s, cli, tmp_path):
    shutil.copytree(scene.v1_root, hub.root, dirs_exist_ok=True)
    for layer in ("imu", "gt", "blueprints"):
        prepare_layer_path(hub.root, layer).write_bytes(b"never read")
    request_counts = Counter()

    def throttle_first_two_requests(kind):
        request_counts[kind] += 1
        return {1: (429, {"Retry-After": "30"}), 2: (429, {})}.get(request_counts[kind])

    hub.get_error_response = throttle_first_two_requests
    assert cli("stage", "select", DATASET_URI, "--out", tmp_path / "out", *CORPUS_OPTIONS).exit_code == 0
    scene.assert_selection_matches_v1(tmp_path / "out")
    assert (
        sorted(hub.get_requested_paths("file"))
        == sorted(hub.get_requested_paths("range"))
        == get_layer_keys(*REQUIRED_LAYERS, "depth")
    )
    assert set(hub.get_requested_paths("list")) == {"", *REQUIRED_LAYERS, "depth"}
    assert set(request_counts) == {"list", "info", "range", "file"}
    assert len(retry_delays_s) == 8 and min(retry_delays_s[::2]) >= 30
    assert (
        PipelineOutput(tmp_path / "out", SEGMENT_ID).read_record("ingest")["fingerprint"]
        == scene.v1_output.read_record("ingest")["fingerprint"]
    )


def test_only_evaluate_fetches_laser_layers(scene, hub, cli, tmp_path):
    shutil.copytree(scene.v2_root, hub.root, dirs_exist_ok=True)
    options = ["--out", tmp_path / "out", "--segment", SEGMENT_ID, *CORPUS_OPTIONS]
    assert cli("stage", "select", DATASET_URI, *options).exit_code == 0
    assert Counter(kind for kind, _ in hub.request_log) == {"info": 1, "range": 5, "file": 5}
    assert sorted(hub.get_requested_paths("file")) == get_layer_keys(*REQUIRED_LAYERS, "arkit_depth")
    hub.request_log.clear()
    assert cli("run", DATASET_URI, *options).exit_code == 0
    assert sorted(hub.get_requested_paths("file")) == get_layer_keys(
        "base", "calibration", "arkit_depth", "gt_depth", "gt_poses", "video_wide"
    )
    scene.assert_v2_labels_match_v1(tmp_path / "out")


def test_discovers_per_scan_corpus_without_listing_every_scan(hub):
    segment_ids = [str(41000000 + index) for index in range(30)]
    for segment in segment_ids:
        (hub.root / segment).mkdir()
        (hub.root / segment / ("base.rrd" if segment != segment_ids[9] else "depth.rrd")).write_bytes(b"RRF2")
    assert [source.uri for source in sources.discover_sources(DATASET_URI, segment_ids[3:5])] == [
        f"{DATASET_URI}/{segment}" for segment in segment_ids[3:5]
    ]
    assert hub.get_requested_paths("list") == []
    assert [source.segment for source in sources.discover_sources(DATASET_URI, [])] == segment_ids
    assert set(hub.get_requested_paths("list")) == {"", segment_ids[9]}
    assert len(hub.get_requested_paths("info")) < 6


def test_reads_zip_archive(scene, hub, cli, tmp_path):
    shutil.make_archive(hub.root / "my scans", "zip", scene.v1_root)
    assert (
        cli("stage", "select", f"{DATASET_URI}/my scans.zip", "--out", tmp_path / "out", *CORPUS_OPTIONS).exit_code == 0
    )
    scene.assert_selection_matches_v1(tmp_path / "out")


@pytest.mark.parametrize("throttled_kind", ["list", "info", "range", "file"])
def test_persistent_http_429_is_transient_error(scene, hub, cli, tmp_path, throttled_kind):
    shutil.copytree(scene.v1_root, hub.root, dirs_exist_ok=True)
    hub.get_error_response = lambda kind: (429, {}) if kind == throttled_kind else None
    result = cli("run", DATASET_URI, "--out", tmp_path / "out", *CORPUS_OPTIONS)
    assert result.exit_code == 75
    assert "HTTP 429" in result.err and "Traceback" not in result.err


@pytest.mark.parametrize("segments", [[], ["--segment", SEGMENT_ID]])
def test_missing_or_private_dataset_is_input_error(hub, cli, tmp_path, segments):
    cli("run", "hf://datasets/lab/other", "--out", tmp_path, *segments).assert_input_error(
        "lab/other", "401", "HF_TOKEN"
    )


def test_gated_download_is_input_error(scene, hub, cli, tmp_path):
    shutil.copytree(scene.v1_root, hub.root, dirs_exist_ok=True)
    hub.get_error_response = lambda kind: (403, {"X-Error-Code": "GatedRepo"}) if kind in ("range", "file") else None
    cli("run", DATASET_URI, "--out", tmp_path / "out", *CORPUS_OPTIONS).assert_input_error("403", "HF_TOKEN")


def test_rejects_invalid_uri_write_and_offline_mode(scene, hub, cli, tmp_path, monkeypatch):
    cli("run", f"{DATASET_URI}/nowhere", "--out", tmp_path).assert_input_error("nowhere", "does not exist")
    cli("run", "hf://datasets/scans", "--out", tmp_path).assert_input_error("namespace/name")
    cli("run", scene.v1_root, "--out", DATASET_URI, *CORPUS_OPTIONS).assert_input_error("read-only")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cli("run", DATASET_URI, "--out", tmp_path).assert_input_error("HF_HUB_OFFLINE")
