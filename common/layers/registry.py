"""The derived layers: their entities, image encodings and index columns.

`publish`, the index and the viewer's blueprint read `LAYERS`. A new layer is one entry here, and its chunk writer in
`stages/publish/layers.py`. No two layers may write the same entity, because the catalog would hide one of them.
The layer of a user's model is not in `LAYERS`: `find_layer` derives it from its name.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from splatlabel.common.models.registry import DEPTH_MODELS, MODEL_LAYER_PATTERN
from splatlabel.common.rrd import entities

Series = Literal["wide", "ultrawide", "laser"]
"""A sequence of frames. `laser` is the wide camera's frames that have laser depth; most of them are not labelled."""
CAMERA_SERIES: tuple[Literal["wide", "ultrawide"], ...] = ("wide", "ultrawide")
SPLAT_ENTITY = f"{entities.WORLD}/splats"


@dataclass(frozen=True)
class ImageSpec:
    """An entity with one encoded image per frame."""

    series: Series
    name: str
    """Identifies the image among those of one frame."""
    entity: str
    encoding: Literal["depth", "png", "jpeg"]
    source: tuple[str, str]
    """The stage that computes the image, and its column in that stage's image table."""
    is_indexed: bool = False
    """Whether the index has its byte range, in the columns `<name>.offset`, `<name>.length` and so on."""

    @property
    def pinhole_entity(self) -> str:
        return self.entity.rpartition("/")[0]


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    name: str
    images: tuple[ImageSpec, ...] = ()
    other_entities: tuple[str, ...] = ()
    """The entities that are neither images nor their pinholes."""
    required_table: tuple[str, Series] | None = None
    """The stage and series of an image table without which a run has no such layer."""
    required_column: str | None = None
    """A column that `required_table` must have. The tables of an earlier version of its stage lack it."""
    model_stage: Literal["depth", "normals"] | None = None
    """The stage whose model's output the layer has."""
    model: str | None = None
    """Only a run in which `model_stage` used this registry entry has the layer. None for a user's model."""

    def get_image(self, series: Series, name: str) -> ImageSpec:
        return next(image for image in self.images if (image.series, image.name) == (series, name))


def get_mesh_entity(depth_model: str) -> str:
    return f"{entities.WORLD}/{depth_model}/mesh"


def get_refined_pose_entity(series: str) -> str:
    return f"{entities.WORLD}/refined/{series}"


def get_refined_pinhole_entity(series: str) -> str:
    return f"{get_refined_pose_entity(series)}/pinhole"


def get_sharpness_entity(camera: str) -> str:
    return f"{entities.get_video_entity(camera)}/sharpness"


def get_selection_entity(camera: str, state: str) -> str:
    """Return the entity of the candidate frames whose `state` is `chosen` or `rejected`."""
    return f"/frame_selection/{camera}/{state}"


def get_l1_error_entity(reference: str, candidate: str) -> str:
    return f"/evaluation/{reference}/{candidate}/l1_mm"


def _make_depth_layer(name: str, model: str | None = None) -> LayerSpec:
    entity = f"{entities.WIDE}/pinhole_{model or name}/depth"
    return LayerSpec(
        name=name,
        images=(ImageSpec("wide", "per_frame", entity, "depth", ("depth", "depth"), is_indexed=True),),
        other_entities=(get_mesh_entity(model or name),),
        model_stage="depth",
        model=model,
    )


def _make_normals_layer(name: str) -> LayerSpec:
    entities_by_camera = {"wide": f"{entities.WIDE}/pinhole_{name}/normals", "ultrawide": f"{_RECTIFIED}/{name}"}
    images = tuple(
        ImageSpec(camera, "per_frame_normals", entities_by_camera[camera], "png", ("normals", "normals"))
        for camera in CAMERA_SERIES
    )
    return LayerSpec(name=name, images=images, model_stage="normals")


def _make_lidar_images(series: Series, pinhole: str, stage: str) -> tuple[ImageSpec, ImageSpec]:
    return (
        ImageSpec(series, "lidar", f"{pinhole}/depth", "depth", (stage, "lidar"), is_indexed=True),
        ImageSpec(series, "lidar_confidence", f"{pinhole}/confidence", "png", (stage, "confidence"), is_indexed=True),
    )


def _make_label_images(name: str, child: str, encoding: Literal["depth", "png"]) -> tuple[ImageSpec, ...]:
    """Return one of `render`'s images for both cameras, each at `child` under the camera's label pinhole."""
    pinholes = entities.LABEL_PINHOLES
    return tuple(
        ImageSpec(camera, name, f"{pinholes[camera]}/{child}", encoding, ("render", name), is_indexed=True)
        for camera in CAMERA_SERIES
    )


_LABELS = entities.LABEL_PINHOLES["wide"]
_RECTIFIED = entities.RECTIFIED_PINHOLE
_LASER = entities.LASER_PINHOLE

LAYERS = (
    LayerSpec(
        name="frame_selection",
        other_entities=(
            *map(get_sharpness_entity, CAMERA_SERIES),
            *(get_selection_entity(camera, state) for camera in CAMERA_SERIES for state in ("chosen", "rejected")),
        ),
    ),
    *(_make_depth_layer(model.layer, model.name) for model in DEPTH_MODELS if model.layer),
    LayerSpec(
        name="moge_normals",
        images=(
            ImageSpec(
                "wide", "per_frame_normals", f"{entities.WIDE}/pinhole_moge/normals", "png", ("normals", "normals")
            ),
        ),
        required_table=("normals", "wide"),
        model_stage="normals",
        model="moge",
    ),
    LayerSpec(
        name="ultrawide_normals",
        images=(ImageSpec("ultrawide", "per_frame_normals", f"{_RECTIFIED}/normals", "png", ("normals", "normals")),),
        required_table=("normals", "ultrawide"),
        model_stage="normals",
        model="moge",
    ),
    LayerSpec(
        name="ultrawide_depth",
        images=(
            ImageSpec("ultrawide", "rgb", f"{_RECTIFIED}/rgb", "jpeg", ("select", "rgb"), is_indexed=True),
            ImageSpec("ultrawide", "mesh_depth", f"{_RECTIFIED}/depth", "depth", ("fuse", "depth")),
        ),
        required_table=("render", "ultrawide"),
    ),
    LayerSpec(name="splat", other_entities=(SPLAT_ENTITY, *map(get_refined_pose_entity, CAMERA_SERIES))),
    LayerSpec(name="splat_depth", images=_make_label_images("depth", "depth_splat", "depth")),
    LayerSpec(
        name="splat_triage",
        images=(
            *_make_label_images("normals", "normals_splat", "png"),
            ImageSpec("wide", "error_lidar", f"{entities.LIDAR_PINHOLE}/error", "png", ("render", "error_lidar")),
            ImageSpec("ultrawide", "rgb_splat", f"{_RECTIFIED}/rgb_splat", "jpeg", ("render", "rgb")),
            ImageSpec("ultrawide", "error_rgb", f"{_RECTIFIED}/error_rgb", "png", ("render", "error_rgb")),
            ImageSpec("ultrawide", "error_depth", f"{_RECTIFIED}/error_depth", "png", ("render", "error_depth")),
            ImageSpec("ultrawide", "error_normal", f"{_RECTIFIED}/error_normal", "png", ("render", "error_normal")),
        ),
    ),
    LayerSpec(name="splat_confidence", images=_make_label_images("confidence", "confidence", "png")),
    LayerSpec(
        name="motion_mask",
        images=_make_label_images("motion", "motion_mask", "png"),
        required_table=("render", "wide"),
        required_column="motion",
    ),
    LayerSpec(
        name="label_rgb",
        images=(ImageSpec("wide", "rgb", f"{_LABELS}/rgb", "jpeg", ("select", "rgb"), is_indexed=True),),
    ),
    LayerSpec(name="label_lidar", images=_make_lidar_images("wide", entities.LIDAR_PINHOLE, "select")),
    LayerSpec(
        name="label_laser",
        images=(
            ImageSpec("laser", "depth", f"{_LASER}/depth", "depth", ("evaluate", "depth"), is_indexed=True),
            ImageSpec("laser", "rgb", f"{_LASER}/rgb", "jpeg", ("evaluate", "rgb"), is_indexed=True),
            *_make_lidar_images("laser", entities.LASER_LIDAR_PINHOLE, "evaluate"),
        ),
        other_entities=(get_refined_pose_entity("laser"),),
        required_table=("evaluate", "laser"),
    ),
    LayerSpec(name="evaluation", other_entities=(get_l1_error_entity("<reference>", "<candidate>"),)),
)

INDEXED_IMAGE_NAMES = tuple(dict.fromkeys(image.name for layer in LAYERS for image in layer.images if image.is_indexed))


def find_layer(name: str) -> LayerSpec | None:
    """Return the entry of `LAYERS`, or the layer of a user's model, with this `name`. None if it is neither."""
    if match := re.fullmatch(MODEL_LAYER_PATTERN, name):
        return _make_depth_layer(name) if match["stage"] == "depth" else _make_normals_layer(name)
    return next((layer for layer in LAYERS if layer.name == name), None)


def list_layers(names: Iterable[str]) -> list[LayerSpec]:
    """Return `LAYERS`, followed by those of `names` that are layers of a user's model."""
    return list(dict.fromkeys([*LAYERS, *filter(None, map(find_layer, sorted(names)))]))


def get_image_entity(series: Series, name: str) -> str:
    """Return the entity of an image that only one layer has. For `per_frame`, use `LayerSpec.get_image`."""
    (entity,) = (
        image.entity for layer in LAYERS for image in layer.images if (image.series, image.name) == (series, name)
    )
    return entity
