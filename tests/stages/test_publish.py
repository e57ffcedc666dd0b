"""The content of the published layers, and how they join the source's."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rerun as rr
from datafusion import col

from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.layers.registry import LAYERS
from splatlabel.common.rrd import entities
from splatlabel.common.rrd.entities import LABEL_PINHOLES, RECTIFIED_PINHOLE, WIDE
from splatlabel.common.rrd.reader import LayerFile
from splatlabel.simulate.rig import Rig
from splatlabel.stages.publish.layers import CHUNK_WRITERS
from tests.support.runs import SMALL_SCAN, TINY_OPTIONS, run_pipeline
from tests.support.stage_harness import compute_angles_degrees

OFFLINE_LAYERS = {"frame_selection", "guided_depth", "ultrawide_depth", "splat", "splat_depth", "splat_triage"}
OFFLINE_LAYERS |= {"splat_confidence", "motion_mask", "label_rgb", "label_lidar", "label_laser", "evaluation"}
DEPTH = "EncodedDepthImage:blob"
IMAGE = "EncodedImage:blob"
SAMPLE = "VideoStream:sample"
FX_FY_CX_CY = [0, 4, 6, 7]  # indices into a flattened, column-major `image_from_camera`


def make_network_options(weights):
    options = ["--preset=fast", *TINY_OPTIONS, "--set=depth.network_size=224", "--set=normals.tokens=48"]
    options += [f"--set=depth.model={weights / 'promptda'}", f"--set=normals.model={weights / 'moge'}"]
    return [*options, "--set=depth.check_against_lidar=false", "--set=normals.check_against_lidar=false"]


@pytest.fixture(scope="module")
def network_output(corpus, weights_directory, tmp_path_factory):
    return run_pipeline(corpus, tmp_path_factory.mktemp("network_output"), make_network_options(weights_directory))


@pytest.fixture(params=["labelled_output", "network_output"])
def preset_output(request):
    return request.getfixturevalue(request.param)


def read_columns(path):
    """Return the entity and name of each component column of a layer."""
    columns = set()
    for chunk in rr.chunk.RrdReader(path).store().stream():
        index_column_count = 1 if chunk.is_static else 2  # the row id, and the timeline
        columns.update((chunk.entity_path, name) for name in chunk.to_record_batch().schema.names[index_column_count:])
    return columns


def expand_braces(text):
    """Return the expansions of `text`, as a shell expands `{a,b}`."""
    match = re.search(r"{(.*?)}", text)
    if not match:
        return {text}
    return set().union(*(expand_braces(text.replace(match[0], option, 1)) for option in match[1].split(",")))


def list_entities(layer):
    return {*layer.other_entities, *(image.entity for image in layer.images)}


def test_docs_name_every_layer_and_entity_of_the_registry():
    text = (Path(__file__).parents[2] / "docs/layers.md").read_text()
    abbreviations = {
        "WIDE": WIDE,
        "LABELS": LABEL_PINHOLES["wide"],
        "RECT": RECTIFIED_PINHOLE,
        "<camera>": f"{{{WIDE},{entities.ULTRAWIDE}}}",
    }
    for abbreviation, entity in abbreviations.items():
        text = text.replace(f"`{abbreviation}/", f"`{entity}/")
    documented = {name for code_span in re.findall(r"`([^`\n]+)`", text) for name in expand_braces(code_span)}
    for layer in LAYERS:
        assert {layer.name, *list_entities(layer)} - documented == set()


def test_every_layer_has_a_chunk_writer():
    assert CHUNK_WRITERS.keys() == {layer.name for layer in LAYERS}


def test_layers_contain_only_registered_entities_and_their_pinholes(preset_output):
    for layer in LAYERS:
        if layer.name in preset_output.layer_paths:
            patterns = [re.sub("<.*?>", "[^/]+", entity) for entity in list_entities(layer)]
            unregistered = {
                entity
                for entity, component in read_columns(preset_output.layer_paths[layer.name])
                if not component.startswith(("Pinhole:", "ViewCoordinates:"))
                and not re.fullmatch("|".join(["/__properties.*", *patterns]), entity)
            }
            assert unregistered == set(), layer.name


def test_splat_depth_is_more_accurate_than_lidar(labelled_output):
    scores = labelled_output.scores["laser"]["candidates"]
    assert scores["splat"]["filled_l1_mm"] < 0.6 * scores["raw_lidar"]["filled_l1_mm"]
    assert scores["splat"]["coverage"] > 0.97


def test_preset_determines_the_layers(labelled_output, network_output):
    assert set(labelled_output.layer_paths) == OFFLINE_LAYERS
    assert set(network_output.layer_paths) == OFFLINE_LAYERS - {"guided_depth"} | {
        "promptda",
        "moge_normals",
        "ultrawide_normals",
    }
    assert not any(
        "promptda" in entity for path in labelled_output.layer_paths.values() for entity, _ in read_columns(path)
    )
    assert (f"{RECTIFIED_PINHOLE}/error_normal", IMAGE) in read_columns(network_output.layer_paths["splat_triage"])
    provenance = network_output.open_layer("evaluation").read_static("/__properties/splatlabel")
    assert provenance["flags"][0].startswith("depth_unchecked,normals_unchecked,poor_fit")
    assert provenance["depth_model"][0].startswith("sha256:")


def test_layers_pass_verification_and_share_one_fingerprint(preset_output):
    command = [Path(sys.executable).with_name("rerun"), "rrd", "verify", *preset_output.layer_paths.values()]
    assert subprocess.run(command, capture_output=True).returncode == 0
    for name in preset_output.layer_paths:
        assert preset_output.open_layer(name).recording_id == preset_output.segment
        version_tag = preset_output.open_layer(name).read_static(f"/__properties/layer_{name}")
        assert version_tag["fingerprint"] == [preset_output.read_record("publish")["fingerprint"]]


def test_no_two_layers_write_the_same_column(preset_output, corpus):
    earlier_columns = set()
    for path in [*preset_output.layer_paths.values(), *corpus.glob("*/*.rrd")]:
        layer_columns = read_columns(path) - {("/world", "ViewCoordinates:xyz")}
        assert not layer_columns & earlier_columns, path
        earlier_columns |= layer_columns


def test_every_image_has_a_video_timestamp_and_a_pinhole_of_its_size(preset_output, corpus):
    layer_by_column = {
        column: name for name, path in preset_output.layer_paths.items() for column in read_columns(path)
    }
    images = [(entity, component) for entity, component in layer_by_column if component in (DEPTH, IMAGE)]
    assert len(images) >= 13
    for entity, component in images:
        pinhole_entity = entity.rsplit("/", 1)[0]
        camera = "wide" if entity.startswith(WIDE) else "ultrawide"
        blobs = preset_output.open_layer(layer_by_column[entity, component]).read_blobs(entity, component)
        video_layer = LayerFile(corpus / f"video_{camera}" / f"{preset_output.segment}.rrd")
        video = video_layer.read_blobs(entities.get_video_entity(camera), SAMPLE)
        assert set(blobs.times_ns) <= set(video.times_ns[1:])
        pinhole_layer = preset_output.open_layer(layer_by_column[pinhole_entity, "Pinhole:resolution"])
        sizes = dict(zip(*pinhole_layer.read_values(pinhole_entity, "Pinhole:resolution"), strict=True))
        assert {tuple(sizes[time_ns]) for time_ns in blobs.times_ns} == {get_image_size(codecs.decode_grey(blobs[0]))}


@pytest.mark.parametrize("camera", ["wide", "ultrawide"])
def test_labels_match_ground_truth_under_the_published_intrinsics(labelled_output, camera):
    rig = Rig(SMALL_SCAN)
    entity = LABEL_PINHOLES[camera]
    depth = labelled_output.open_layer("splat_depth").read_blobs(f"{entity}/depth_splat", DEPTH)
    normals = labelled_output.open_layer("splat_triage").read_blobs(f"{entity}/normals_splat", IMAGE)
    confidence = labelled_output.open_layer("splat_confidence").read_blobs(f"{entity}/confidence", IMAGE)
    times_ns, matrices = labelled_output.open_layer("splat").read_numbers(
        f"/world/refined/{camera}/pinhole", "Pinhole:image_from_camera"
    )
    assert times_ns.tolist() == depth.times_ns.tolist() == normals.times_ns.tolist() == confidence.times_ns.tolist()
    for row in range(2, len(depth), 7):
        time_s = times_ns[row] * 1e-9
        depth_m = codecs.decode_depth(depth[row])
        pose = rig.get_true_camera(time_s).world_from_camera
        pose = pose @ rig.rig_from_ultrawide if camera == "ultrawide" else pose
        truth = rig.trace_ground_truth(Camera(Pinhole(*matrices[row, FX_FY_CX_CY], *get_image_size(depth_m)), pose))
        has_label = depth_m > 0
        error_m = abs(depth_m - truth.depth_m)
        if camera == "wide":  # The dark screen has neither laser depth nor a label.
            has_laser = resize_nearest(rig.render_laser_depth_m(time_s), get_image_size(has_label)) > 0
            assert has_label[has_laser].mean() > 0.95
        assert has_label.mean() > 0.25
        assert np.median(error_m[has_label]) < 0.008
        assert np.mean(error_m[has_label] > 0.1) < 0.05
        label_normals = codecs.decode_normals(normals[row])
        assert np.median(compute_angles_degrees(label_normals, -truth.normals_world @ pose[:3, :3])[has_label]) < 8
        np.testing.assert_array_equal(label_normals.any(-1), has_label)
        np.testing.assert_array_equal(codecs.decode_grey(confidence[row]) > 0, has_label)


def test_each_candidate_is_the_sharpest_of_its_window_or_has_a_rejection_reason(labelled_output):
    layer = labelled_output.open_layer("frame_selection")
    times_ns, sharpness = layer.read_numbers(f"{entities.get_video_entity('wide')}/sharpness", "Scalars:scalars")
    chosen_ns, chosen = layer.read_numbers("/frame_selection/wide/chosen", "sharpness")
    assert len(times_ns) == 80
    window_maxima = sharpness.reshape(-1, 2).max(1)[chosen_ns // 10**8]
    assert np.mean(chosen == window_maxima) > 0.9  # In the other windows, the sharpest frame has no pose or LiDAR.
    assert "no_pose" in layer.read_values("/frame_selection/wide/rejected", "reason")[1]
    held_out_times_ns, held_out = layer.read_values("/frame_selection/wide/chosen", "held_out")
    labelled_ns = labelled_output.open_layer("label_rgb").read_blobs(f"{LABEL_PINHOLES['wide']}/rgb", IMAGE).times_ns
    assert 4 <= sum(held_out) <= 6
    assert labelled_ns.tolist() == held_out_times_ns.tolist()


def test_one_catalog_query_joins_video_label_sharpness_and_laser(corpus, output, cli):
    with rr.server.Server(temporary=True) as server:
        options = [*TINY_OPTIONS, "--set=render.frames=all", f"--set=publish.catalog={server.url()}"]
        assert cli("run", corpus, "--out", output.root, *options).executed_stages == ["render", "evaluate", "publish"]
        dataset = server.client().get_dataset("splatlabel")
        video = f"{entities.get_video_entity('wide')}:{SAMPLE}"
        depth = f"{LABEL_PINHOLES['wide']}/depth_splat:{DEPTH}"
        sharpness = f"{entities.get_video_entity('wide')}/sharpness:Scalars:scalars"
        laser = f"{entities.LASER}:{DEPTH}"
        # A laser timestamp is slightly earlier or later than that of its video frame.
        laser_ns = LayerFile(corpus / "depth" / f"{output.segment}.rrd").read_blobs(entities.LASER, DEPTH).times_ns
        query = dataset.reader(
            "video_time", using_index_values={output.segment: laser_ns + 5_000_000}, fill_latest_at=True
        )
        rows = query.select(*map(col, (video, depth, sharpness, laser))).to_arrow_table().to_pylist()
        labelled_rows = dataset.reader("video_time").filter(col(depth).is_not_null())
        joined = labelled_rows.select(
            *map(col, (video, sharpness, f"{LABEL_PINHOLES['wide']}/rgb:{IMAGE}"))
        ).to_arrow_table()
        (segment_row,) = dataset.segment_table().to_arrow_table().to_pylist()
    assert len(rows) == len(laser_ns) == 5
    labels = output.open_layer("splat_depth").read_blobs(f"{LABEL_PINHOLES['wide']}/depth_splat", DEPTH)
    for row, time_ns in zip(rows, laser_ns, strict=True):
        assert bytes(row[depth][0]) == labels[abs(labels.times_ns - time_ns).argmin()]
        label_m, laser_m = (codecs.decode_depth(bytes(row[name][0])) for name in (depth, laser))
        assert len(row[video][0]) > 0
        assert row[sharpness][0] > 0
        assert np.median(label_m[label_m > 0]) == pytest.approx(np.median(laser_m[laser_m > 0]), rel=0.03)
    assert joined.num_rows > 70
    assert [column.null_count for column in joined.columns] == [0, 0, 0]
    assert set(segment_row["rerun_layer_names"]) == OFFLINE_LAYERS | {path.name for path in corpus.iterdir()}
    assert segment_row["property:laser:splat_l1_mm"] == [output.scores["laser"]["candidates"]["splat"]["l1_mm"]]


def test_changing_preset_replaces_all_layers_in_store_and_catalog(
    corpus, network_output, weights_directory, tmp_path, cli
):
    output = network_output.copy(tmp_path / "out")
    with rr.server.Server(temporary=True) as server:
        for options in (make_network_options(weights_directory), ["--preset=offline", *TINY_OPTIONS]):
            result = cli("run", corpus, "--out", output.root, *options, f"--set=publish.catalog={server.url()}")
            assert result.exit_code == 0
        dataset = server.client().get_dataset("splatlabel")
        (segment_row,) = dataset.segment_table().to_arrow_table().to_pylist()
    assert set(output.layer_paths) == OFFLINE_LAYERS
    assert set(segment_row["rerun_layer_names"]) == OFFLINE_LAYERS | {path.name for path in corpus.iterdir()}
