"""A running Rerun catalog as a source, on loopback."""

import shutil
from dataclasses import replace

import pytest
import rerun as rr
from rerun.catalog import OnDuplicateSegmentLayer

from splatlabel.common.rrd.scan_writer import write_source_layers
from splatlabel.common.scan.source import SOURCE_LAYERS
from splatlabel.discovery import sources
from tests.support.corpus_v2 import CORPUS_OPTIONS, SEGMENT_ID, get_corpus_scene, get_recording, prepare_layer_path
from tests.support.runs import PipelineOutput


@pytest.fixture
def scene(tmp_path_factory):
    return get_corpus_scene(tmp_path_factory.getbasetemp())


def start_catalog(port=None):
    return rr.server.Server(temporary=True, host="127.0.0.1", port=port)


def register_corpus(server, corpus, name="my scans", layers="*"):
    dataset = server.client().create_dataset(name, exist_ok=True)
    for path in corpus.glob(f"{layers}/*.rrd"):
        dataset.register(
            [path.as_uri()], layer_name=path.parent.name, on_duplicate=OnDuplicateSegmentLayer.REPLACE
        ).wait()
    return dataset


def test_labels_match_file_source_and_stay_up_to_date_after_restart(scene, cli, tmp_path):
    output_root = tmp_path / "out"
    with start_catalog() as server:
        dataset = register_corpus(server, scene.v1_root)
        url = server.url()
        options = [
            "--out",
            output_root,
            *CORPUS_OPTIONS,
            f"--set=publish.catalog={url}",
            "--set=publish.dataset=my scans",
        ]
        assert cli("run", url, *options).exit_code == 0
        scene.assert_selection_matches_v1(output_root)
        assert PipelineOutput(output_root, SEGMENT_ID).scores == scene.v1_output.scores
        assert dataset.segment(SEGMENT_ID).layers() == {
            *SOURCE_LAYERS,
            *PipelineOutput(output_root, SEGMENT_ID).layer_paths,
        }
        repeated_run = cli("run", dataset.segment_url(SEGMENT_ID), *options)
        assert (repeated_run.exit_code, repeated_run.executed_stages) == (0, [])
    offline_run = cli("stage", "select", "--out", output_root, "--segment", SEGMENT_ID, "--force")
    assert offline_run.exit_code == cli("run", url, *options).exit_code == 75
    assert "once the catalog is running" in offline_run.err
    with start_catalog(int(url.rsplit(":", 1)[1])) as server:
        register_corpus(server, scene.v1_root)
        repeated_run = cli("run", url, *options)
        assert (repeated_run.exit_code, repeated_run.executed_stages) == (0, [])
        forced_run = cli("stage", "evaluate", "--out", output_root, "--segment", SEGMENT_ID, "--force")
        assert forced_run.executed_stages == ["evaluate"]


def test_reads_schema_v2_and_laser_from_catalog(scene, cli, tmp_path):
    with start_catalog() as server:
        register_corpus(server, scene.v2_root)
        assert cli("run", server.url(), "--out", tmp_path, *CORPUS_OPTIONS).exit_code == 0
    scene.assert_v2_labels_match_v1(tmp_path)


@pytest.mark.parametrize("layer", ["calibration", "depth"])
def test_replacing_layer_changes_content_id(scene, tmp_path, layer):
    lidar = [(time_ns, replace(frame, depth_m=frame.depth_m + 0.1)) for time_ns, frame in get_recording().lidar]
    write_source_layers(replace(get_recording(), lidar=lidar), lambda name: prepare_layer_path(tmp_path, name))
    with start_catalog() as server:
        register_corpus(server, scene.v1_root)
        (source,) = sources.discover_sources(server.url(), [])
        original_content_id = source.resolve_content_id().content_id
        register_corpus(server, tmp_path, layers=layer)
        assert source.resolve_content_id().content_id != original_content_id


def test_every_dataset_url_form_resolves_to_same_source(scene):
    with start_catalog() as server:
        dataset = register_corpus(server, scene.v1_root)
        url = server.url()
        (expected,) = sources.discover_sources(url, [])
        register_corpus(server, scene.v2_root, "other")
        paths = ["my scans", "dataset/my%20scans/", f"entry/{dataset.id}", f"dataset/{dataset.id}"]
        for uri in (
            expected.uri,
            dataset.segment_url(SEGMENT_ID, "video_time", 1, 2),
            *(f"{url}/{path}" for path in paths),
        ):
            assert sources.discover_sources(uri, []) == [expected]


def test_invalid_catalog_sources_report_their_cause(scene, cli, tmp_path):
    with start_catalog() as server:
        url = server.url()
        options = ["--out", tmp_path, *CORPUS_OPTIONS]
        cli("run", url, *options).assert_input_error("has no dataset")
        register_corpus(server, scene.v1_root, "complete")
        register_corpus(server, scene.v1_root, "partial", layers="[bcd]*")
        cli("run", url, *options).assert_input_error("several", "complete, partial")
        cli("run", f"{url}/omplete", *options).assert_input_error("no such dataset", "complete, partial")
        cli("run", f"{url}/partial", *options).assert_input_error("`video_wide` layer is missing")
        cli("run", f"{url}/complete?segment_id=7", *options).assert_input_error("no such segment")
        cli("run", f"{url}/complete", "--segment=7", *options).assert_input_error("segment 7 is not in")
        cli("run", url.replace("://", "://me:word@"), *options).assert_input_error("credentials")


def test_publish_registers_v2_layers_under_their_original_names(scene, cli, tmp_path):
    corpus = shutil.copytree(scene.v1_root, tmp_path / "scans")
    output = scene.v1_output.copy(tmp_path / "out")
    (corpus / "depth").rename(corpus / "arkit_depth")
    shutil.copytree(scene.v2_root / "gt_poses", corpus / "gt_poses")
    with start_catalog() as server:
        run = cli("run", corpus, "--out", output.root, *CORPUS_OPTIONS, f"--set=publish.catalog={server.url()}")
        assert (run.exit_code, run.executed_stages) == (0, ["evaluate", "publish"])  # a laser layer was added
        layers = server.client().get_dataset("splatlabel").segment(SEGMENT_ID).layers()
    assert layers == {*output.layer_paths, *(directory.name for directory in corpus.iterdir())}
