"""The viewer's blueprint for inspecting labels. It has a view only for data that the given layers contain."""

import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import rerun as rr
import rerun.blueprint as rrb
from rerun.blueprint.encodings import ComponentSourceKind, VisualizerComponentMapping
from rerun.catalog import DatasetEntry

from splatlabel.common.layers import registry
from splatlabel.common.layers.registry import LayerSpec, Series, get_image_entity
from splatlabel.common.rrd import entities
from splatlabel.common.scan.source import STORED_LAYER_NAMES

Point = tuple[float, float, float]

_BLUE = (110, 170, 255)
_ORANGE = (255, 170, 70)
_GREEN = (90, 230, 120)
_RED = (255, 80, 80)
_GREY = (170, 170, 170)
_BACKGROUND_COLOUR = (24, 24, 28)
_CAMERA_COLOURS = {"wide": _BLUE, "ultrawide": _ORANGE}
_SELECTION_COLOURS = {"chosen": _GREEN, "rejected": _RED}
_CANDIDATE_STYLES = {"raw_lidar": ("LiDAR", _GREY), "per_frame": ("per-frame", _ORANGE), "splat": ("splat", _GREEN)}
_MOTION_MASK_OPACITY = 0.5
_DEFAULT_FRUSTUM_LENGTH_M = 0.15
_FRUSTUM_LENGTH_DIVISOR = 25_000  # Converts the maximum depth in millimetres to 4% of it in metres.


@dataclass(frozen=True, kw_only=True)
class InitialView:
    """The depth colour range and the 3D viewpoint for one scan."""

    depth_range_mm: tuple[float, float]
    eye: Point
    target: Point


@dataclass(frozen=True, kw_only=True)
class ViewerLayout:
    layers: frozenset[str]
    initial_view: InitialView | None = None

    @classmethod
    def from_layers(cls, layers: Collection[str], initial_view: InitialView | None = None) -> Self:
        return cls(layers=frozenset(layers), initial_view=initial_view)

    def build_blueprint(self) -> rrb.Blueprint:
        scene = rrb.Vertical(self._make_scene_views(), rrb.Horizontal(*self._make_video_views()), row_shares=[2, 1])
        labels = self._make_wide_views()
        if "ultrawide" in self._cameras:
            labels = rrb.Tabs(labels, self._make_ultrawide_views())
        plots = rrb.Horizontal(self._make_sharpness_plot(), self._make_error_plot(), column_shares=[5, 3])
        return rrb.Blueprint(
            rrb.Vertical(rrb.Horizontal(scene, labels, column_shares=[3, 5]), plots, row_shares=[4, 1]),
            rrb.BlueprintPanel(state="collapsed"),
            rrb.SelectionPanel(state="collapsed"),
            rrb.TimePanel(state="collapsed", timeline=entities.TIMELINE),
            auto_views=False,
        )

    @property
    def _cameras(self) -> list[Series]:
        return ["wide", "ultrawide"] if "ultrawide_depth" in self.layers else ["wide"]

    @property
    def _depth_layers(self) -> list[LayerSpec]:
        """The layers with per-frame depth. A catalog can have several, from scans with different presets."""
        layers = registry.list_layers(self.layers)
        return [layer for layer in layers if layer.model_stage == "depth" and layer.name in self.layers]

    @property
    def _has_laser(self) -> bool:
        return "label_laser" in self.layers

    def _make_scene_views(self) -> rrb.Container:
        mesh_entities = [entity for layer in self._depth_layers for entity in layer.other_entities]
        return rrb.Vertical(
            self._make_scene_view("Splat", [registry.SPLAT_ENTITY]), self._make_scene_view("Mesh", mesh_entities)
        )

    def _make_scene_view(self, name: str, contents: list[str]) -> rrb.View:
        frustum_length_m = _DEFAULT_FRUSTUM_LENGTH_M
        eye_controls = None
        if self.initial_view:
            _, max_depth_mm = self.initial_view.depth_range_mm
            frustum_length_m = max_depth_mm / _FRUSTUM_LENGTH_DIVISOR
            eye_controls = rrb.EyeControls3D(position=self.initial_view.eye, look_target=self.initial_view.target)
        frusta = {
            registry.get_refined_pinhole_entity(camera): rr.Pinhole.from_fields(
                image_plane_distance=frustum_length_m, color=_CAMERA_COLOURS[camera]
            )
            for camera in self._cameras
        }
        return rrb.Spatial3DView(
            name=f"{name} and cameras",
            origin=entities.WORLD,
            contents=[*contents, *frusta],
            overrides=dict(frusta.items()),
            eye_controls=eye_controls,
            line_grid=False,
            background=_BACKGROUND_COLOUR,
        )

    def _make_video_views(self) -> list[rrb.View]:
        """Return each camera's video, or its labelled frames if the source is no longer available."""
        views = [
            _make_image_view(f"{camera.capitalize()} video", entities.get_video_entity(camera))
            if f"video_{camera}" in self.layers
            else _make_image_view(f"{camera.capitalize()} frames", get_image_entity(camera, "rgb"))
            for camera in self._cameras
        ]
        # In the other cases the labelled frame is already shown: instead of the video, or beside the laser's frame.
        if "video_wide" in self.layers and not self._has_laser:
            views.append(_make_image_view("Labelled frame", get_image_entity("wide", "rgb")))
        return views

    def _make_wide_views(self) -> rrb.Container:
        depth_row = [
            self._make_depth_view("Per-frame depth", layer.get_image("wide", "per_frame").entity)
            for layer in self._depth_layers
        ]
        depth_row.append(self._make_depth_view("Splat depth", get_image_entity("wide", "depth")))
        bottom_row = [
            _make_image_view("Normals", get_image_entity("wide", "normals")),
            _make_image_view("Confidence", get_image_entity("wide", "confidence")),
            *self._make_motion_views("wide"),
        ]
        if "label_lidar" in self.layers:
            depth_row.insert(0, self._make_depth_view("LiDAR", get_image_entity("wide", "lidar")))
            bottom_row.append(_make_image_view("Error against LiDAR", get_image_entity("wide", "error_lidar")))
        elif self.layers.intersection(STORED_LAYER_NAMES["depth"]):
            depth_row.insert(0, self._make_depth_view("LiDAR", entities.LIDAR))
        # Laser frames have other timestamps than labelled frames, so both photographs are shown.
        laser_row = [
            _make_image_view("Labelled frame", get_image_entity("wide", "rgb")),
            _make_image_view("Laser's latest frame", get_image_entity("laser", "rgb")),
            self._make_depth_view("Laser", get_image_entity("laser", "depth")),
        ]
        rows = [depth_row, laser_row, bottom_row] if self._has_laser else [depth_row, bottom_row]
        return rrb.Vertical(*(rrb.Horizontal(*row) for row in rows), name="Wide")

    def _make_ultrawide_views(self) -> rrb.Container:
        motion_views = self._make_motion_views("ultrawide")
        return rrb.Grid(
            _make_image_view("Rectified frame", get_image_entity("ultrawide", "rgb")),
            self._make_depth_view("Mesh depth", get_image_entity("ultrawide", "mesh_depth")),
            self._make_depth_view("Splat depth", get_image_entity("ultrawide", "depth")),
            _make_image_view("Normals", get_image_entity("ultrawide", "normals")),
            _make_image_view("Confidence", get_image_entity("ultrawide", "confidence")),
            *motion_views,
            _make_image_view("Error against the mesh", get_image_entity("ultrawide", "error_depth")),
            grid_columns=3 + len(motion_views),
            name="Ultrawide",
        )

    def _make_motion_views(self, camera: Series) -> list[rrb.View]:
        """Return the motion mask blended over its frame, which darkens the static scene and lightens what moves."""
        if "motion_mask" not in self.layers:
            return []
        mask_entity = get_image_entity(camera, "motion")
        view = rrb.Spatial2DView(
            name="Motion mask",
            origin=entities.LABEL_PINHOLES[camera],
            contents=[get_image_entity(camera, "rgb"), mask_entity],
            overrides={mask_entity: rr.EncodedImage.from_fields(opacity=_MOTION_MASK_OPACITY, draw_order=1)},
        )
        return [view]

    def _make_depth_view(self, name: str, entity: str) -> rrb.View:
        """Return a view with the colour range that all depth views share."""
        if self.initial_view is None:
            return _make_image_view(name, entity)
        colour_range = rr.EncodedDepthImage.from_fields(depth_range=self.initial_view.depth_range_mm)
        return _make_image_view(name, entity, override=colour_range)

    def _make_sharpness_plot(self) -> rrb.View:
        visualizers: dict[str, rrb.Visualizer] = {}
        for camera in self._cameras:
            lines = rr.SeriesLines(names=camera, colors=_CAMERA_COLOURS[camera])
            visualizers[registry.get_sharpness_entity(camera)] = lines.visualizer()
        sharpness_mapping = VisualizerComponentMapping(
            "Scalars:scalars", ComponentSourceKind.SourceComponent, source_component="sharpness"
        )
        for state, colour in _SELECTION_COLOURS.items():
            points = rr.SeriesPoints(names=state, colors=colour, marker_sizes=2.5)
            visualizers[registry.get_selection_entity("wide", state)] = points.visualizer(mappings=[sharpness_mapping])
        return _make_plot_view("Sharpness and chosen frames", visualizers)

    def _make_error_plot(self) -> rrb.View:
        reference, reference_title = ("laser", "the laser") if self._has_laser else ("lidar", "confident LiDAR")
        visualizers = {
            registry.get_l1_error_entity(reference, candidate): rr.SeriesLines(names=name, colors=colour).visualizer()
            for candidate, (name, colour) in _CANDIDATE_STYLES.items()
        }
        return _make_plot_view(f"L1 against {reference_title}, mm", visualizers)


def install_blueprint(dataset: DatasetEntry, layout: ViewerLayout) -> None:
    """Make `layout` the default blueprint of the segments of `dataset`."""
    with tempfile.TemporaryDirectory(prefix="splatlabel-") as scratch_directory:
        path = Path(scratch_directory, "labels.rbl")
        layout.build_blueprint().save(entities.APPLICATION_ID, path)
        blueprint_count = len(dataset.blueprints())
        unique_name = f"labels {blueprint_count + 1}" if blueprint_count else "labels"
        dataset.write_blueprint(path, name=unique_name, set_default=True).wait()


def _make_image_view(name: str, entity: str, override: rr.EncodedDepthImage | None = None) -> rrb.View:
    pinhole_entity = entity.rpartition("/")[0]
    return rrb.Spatial2DView(
        name=name, origin=pinhole_entity, contents=[entity], overrides={entity: override} if override else None
    )


def _make_plot_view(name: str, visualizers: dict[str, rrb.Visualizer]) -> rrb.View:
    return rrb.TimeSeriesView(
        name=name,
        contents=list(visualizers),
        overrides=dict(visualizers.items()),
        plot_legend=rrb.PlotLegend(corner="RightTop"),
    )
