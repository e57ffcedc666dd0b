"""`splatlabel view`, with a real headless viewer."""

import re
import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest
import rerun as rr
import rerun.blueprint as rrb

from splatlabel.catalog.blueprint import ViewerLayout
from splatlabel.viewer import launcher

MANUAL = (Path(__file__).parents[2] / "docs/viewing.md").read_text()
COMMON_PANELS = {"Splat and cameras", "Mesh and cameras", "Wide video", "Labelled frame", "Sharpness and chosen frames"}
COMMON_PANELS |= {
    "LiDAR",
    "Per-frame depth",
    "Splat depth",
    "Normals",
    "Confidence",
    "Motion mask",
    "Error against LiDAR",
}
LEFT_PANEL_CENTRES_PX = [(360, 190), (360, 460), (180, 730), (540, 730)]
"""The (x, y) centres of the 3D views and the videos."""
CHOSEN_FRAME_BGR = (120, 230, 90)


def list_views(node):
    return [node] if isinstance(node, rrb.View) else [view for child in node.contents for view in list_views(child)]


def assert_panels_have_content(image, centres_px):
    """Assert that `image` is not black around `centres_px` and `LEFT_PANEL_CENTRES_PX`."""
    for x, y in [*centres_px, *LEFT_PANEL_CENTRES_PX]:
        assert np.mean(image[y - 80 : y + 80, x - 100 : x + 100].max(axis=2) > 40) > 0.2, (x, y)


def test_documented_screenshot_has_content_in_every_panel(tiny_output, tmp_path, monkeypatch, cli):
    (tmp_path / "demo").symlink_to(tiny_output.root)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    block = re.findall(r"```sh\n(.*?)```", MANUAL.replace("sim-0", tiny_output.segment), re.DOTALL)[0]
    window_arguments, screenshot_arguments = (shlex.split(line)[1:] for line in block.splitlines())
    cli(*window_arguments).assert_input_error("no display", "--screenshot")

    displayed_views = []
    original_capture = launcher.capture_stable_screenshot

    def capture_and_record_views(viewer):
        content = original_capture(viewer)
        displayed_views.extend(viewer.get_state().views)
        return content

    monkeypatch.setattr(launcher, "capture_stable_screenshot", capture_and_record_views)
    result = cli(*screenshot_arguments)
    assert (result.exit_code, result.err) == (0, "")
    assert {view.name for view in displayed_views} >= COMMON_PANELS | {
        "Ultrawide video",
        "Laser",
        "L1 against the laser, mm",
    }
    assert [(view.name, view.reports) for view in displayed_views if view.reports] == []
    image = cv2.imread(result.out.strip())
    assert image.shape == (1080, 1920, 3)
    assert_panels_have_content(image, [(x, y) for x in (920, 1320, 1720) for y in (230, 480, 730)])
    sharpness_plot = image[870:1040, :1100].astype(int)
    assert (abs(sharpness_plot - CHOSEN_FRAME_BGR).max(axis=2) < 20).sum() > 50


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.parametrize("output_fixture", ["scannerapp_output", "tiny_output"])
def test_every_panel_refers_to_existing_entity(request, corpus, output_fixture, with_source):
    output = request.getfixturevalue(output_fixture)
    files = output.layer_paths
    if not with_source:
        files = {name: files[name] for name in output.read_record("publish")["facts"]["layers"]}
    elif output_fixture == "tiny_output":
        files |= {path.parent.name: path for path in corpus.glob(f"*/{output.segment}.rrd")}
    schemas = [rr.chunk.RrdReader(path).store().schema() for path in files.values()]
    entity_paths = {entity_path for schema in schemas for entity_path in schema.entity_paths()}
    panels = list_views(ViewerLayout.from_layers(files).build_blueprint().root_container)
    assert [view.name for view in panels if not entity_paths.intersection(view.contents)] == []
    assert {view.name for view in panels} >= COMMON_PANELS - (
        set() if with_source else {"Wide video", "Labelled frame"}
    )


def test_shows_export_from_s3_at_requested_time(s3, scannerapp_output, tmp_path):
    for directory in ("layers", "segments"):
        s3.upload(scannerapp_output.root / directory, f"bucket/viewed/{directory}")
    result = s3.run_cli(
        "view", "s3://bucket/viewed", scannerapp_output.segment, "--time=0", "--screenshot", tmp_path / "a.png"
    )
    assert (result.returncode, "warning" in result.stderr) == (0, False), result.stderr
    image = cv2.imread(str(tmp_path / "a.png"))
    assert_panels_have_content(image, [(x, y) for x in (920, 1320, 1720) for y in (250, 660)])
    sharpness_plot = image[880:1030, :1190]
    time_cursor_columns = np.flatnonzero((sharpness_plot.min(axis=2) > 150).mean(axis=0) > 0.9)
    assert 0 < time_cursor_columns.max(initial=0) < 100


def test_rejects_invalid_arguments(tiny_output, tmp_path, cli):
    command = ["view", tiny_output.root]
    cli(*command, "absent", "--screenshot", tmp_path / "a.png").assert_input_error("absent has no labels")
    cli(*command, "../a", "--screenshot", tmp_path / "a.png").assert_input_error("not a segment id")
    cli(*command, tiny_output.segment, "--screenshot", tmp_path / "absent/a.png").assert_input_error(
        "an existing directory"
    )
    cli(*command, tiny_output.segment, "--time=nan").assert_input_error("number of seconds")


def test_missing_vulkan_driver_error_names_package(tiny_output, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "absent.json"))
    monkeypatch.setenv("WGPU_BACKEND", "vulkan")
    result = cli("view", tiny_output.root, tiny_output.segment, "--screenshot", tmp_path / "a.png")
    assert (result.exit_code, "mesa-vulkan-drivers" in result.err, list(tmp_path.iterdir())) == (1, True, [])
