"""Mirror detection in rooms of textured rectangles, and the rendering of a `SpecularRegion`. The world's z is up."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.lidar import Lidar
from splatlabel.stages.fuse.mirrors import find_mirrors
from splatlabel.stages.fuse.plane_fitting import Plane
from splatlabel.stages.fuse.specular_region import SpecularRegion

PINHOLE = Pinhole(90.0, 90.0, 63.5, 47.5, 128, 96)
UP = np.array([0, 0, 1.0])


@dataclass(frozen=True)
class Panel:
    """A two-sided rectangle. `yaw_degrees` is the azimuth of its normal, which `lean_degrees` raises."""

    centre_m: tuple[float, float, float]
    size_m: tuple[float, float]
    yaw_degrees: float = -90
    lean_degrees: float = 0
    colour: tuple[int, int, int] = (170, 160, 150)
    contrast: float = 0.3
    is_mirror: bool = False
    hole_m: tuple[float, float] = (0, 0)

    @property
    def axes(self):
        yaw, lean = np.radians([self.yaw_degrees, self.lean_degrees])
        normal = np.array([np.cos(yaw) * np.cos(lean), np.sin(yaw) * np.cos(lean), np.sin(lean)])
        horizontal = np.array([-np.sin(yaw), np.cos(yaw), 0])
        return np.array([horizontal, np.cross(normal, horizontal), normal])


def trace_rays(panels, origins_m, directions, *, reflect=True):
    """Return each ray's parameter and colour as a sensor measures them, and whether it first hits a mirror."""
    parameters = np.full(len(directions), np.inf)
    indices = np.zeros(len(directions), int)
    for index, panel in enumerate(panels):
        starts_m, steps = panel.axes @ (origins_m - panel.centre_m).T, panel.axes @ directions.T
        hits = -starts_m[2] / (steps[2] + 1e-12)
        x, y = 2 * abs(starts_m[:2] + hits * steps[:2])
        is_inside = (x < panel.size_m[0]) & (y < panel.size_m[1]) & ((x >= panel.hole_m[0]) | (y >= panel.hole_m[1]))
        is_first = is_inside & (hits > 1e-3) & (hits < parameters)
        parameters[is_first], indices[is_first] = hits[is_first], index
    parameters[np.isinf(parameters)] = 0
    points_m = origins_m + parameters[:, None] * directions
    texture = np.sin(points_m @ np.random.default_rng(0).normal(0, 5, (3, 4)) + 1).mean(1)
    shading = 1 + np.array([panel.contrast for panel in panels])[indices] * texture
    colours = np.array([panel.colour for panel in panels])[indices] * shading[:, None]
    mask = np.array([panel.is_mirror for panel in panels])[indices] & reflect
    if mask.any():
        normals = np.array([panel.axes[2] for panel in panels])[indices[mask]]
        reflected = directions[mask] - 2 * (directions[mask] * normals).sum(1, keepdims=True) * normals
        extra_parameters, reflected_colours, _ = trace_rays(panels, points_m[mask], reflected, reflect=False)
        parameters[mask] += extra_parameters
        colours[mask] = 0.85 * reflected_colours
    return parameters, colours, mask


def create_frame(x_m, y_m, yaw_degrees, time_ns=0):
    """Return a frame at a height of 1.4 m that looks slightly downwards."""
    right, up, backward = Panel((0, 0, 0), (0, 0), yaw_degrees + 180, 12).axes
    pose = np.eye(4)
    pose[:3] = np.c_[right, -up, -backward, (x_m, y_m, 1.4)]
    return Frame(stream="wide", time_ns=time_ns, camera=Camera(PINHOLE, pose))


FORWARD_POSES = [(x_m, 0.2, 90 + 15 * x_m) for x_m in np.linspace(-0.6, 0.6, 7)]
BACKWARD_POSES = [(x_m, 0.8, yaw_degrees) for x_m in (-0.4, 0.4) for yaw_degrees in (-180, -135, -90, -45, 0)]


def scan_room(get_panels, poses=(*FORWARD_POSES, *BACKWARD_POSES)):
    """Return views of the panels that `get_panels(frame index)` gives, with 0.3% of depth noise."""
    rng = np.random.default_rng(0)
    frames = [create_frame(*pose, time_ns=index) for index, pose in enumerate(poses)]
    lidars, images, mirror_masks = {}, {}, {}
    for index, frame in enumerate(frames):
        directions = PINHOLE.compute_rays().reshape(-1, 3) @ frame.camera.world_from_camera[:3, :3].T
        depth_m, colours, mask = trace_rays(get_panels(index), frame.camera.position[None], directions)
        depth_m = (depth_m * rng.normal(1, 0.003)).reshape(96, 128).astype(np.float32)
        lidars[frame] = Lidar(depth_m, np.full(depth_m.shape, 2, np.uint8))
        images[frame] = (colours * rng.uniform(0.9, 1.1)).clip(0, 255).reshape(96, 128, 3).astype(np.uint8)
        mirror_masks[frame] = mask.reshape(96, 128)
    return SimpleNamespace(
        world_up=UP,
        get_training_frames=lambda stream: frames,
        read_lidar=lidars.get,
        read_rgb=images.get,
        mirror_masks=mirror_masks,
    )


FLOOR = Panel((0, 2, 0), (4.4, 8), lean_degrees=90, colour=(150, 110, 70))
FRONT_WALL = Panel((0, 2, 1.3), (4.4, 2.6))
# Two rooms that are symmetric about `FRONT_WALL`.
SHELL = [
    FLOOR,
    replace(FLOOR, centre_m=(0, 2, 2.6), colour=(200, 200, 200)),
    *(Panel((x_m, 2, 1.3), (8, 2.6), yaw_degrees=0) for x_m in (-2.2, 2.2)),
    *(Panel((0, y_m, 1.3), (4.4, 2.6)) for y_m in (-2, 6)),
]
FURNITURE = [
    Panel((0.5, -1.5, 0.5), (0.8, 1), yaw_degrees=70, colour=(60, 90, 180)),
    Panel((-0.9, -1.4, 0.8), (0.6, 1.6), yaw_degrees=110, colour=(70, 160, 80)),
]
ROOM = [*SHELL, FRONT_WALL, *FURNITURE]
WALL_MIRROR = Panel((0.1, 1.97, 1.3), (0.8, 1), is_mirror=True)
STANDING_MIRROR = Panel((0, 1.5, 0.85), (0.6, 1.6), yaw_degrees=-100, is_mirror=True)
BORDER = replace(STANDING_MIRROR, size_m=(0.7, 1.7), hole_m=(0.6, 1.6), is_mirror=False)


def measure_overlap(views, regions, margin_cells=0):
    """Return the recall and the precision of the masks of `regions`."""
    expected = np.array(list(views.mirror_masks.values()))
    actual = np.array(
        [
            np.any([region.compute_mask(frame, views.read_lidar(frame).depth_m, margin_cells) for region in regions], 0)
            for frame in views.mirror_masks
        ]
    )
    return actual[expected].mean(), expected[actual].mean()


@pytest.mark.parametrize(
    "panels",
    [[WALL_MIRROR], [STANDING_MIRROR, BORDER], [replace(STANDING_MIRROR, lean_degrees=8)]],
    ids=["wall", "standing", "leaning and frameless"],
)
def test_mirror_is_verified_in_its_plane(panels):
    views = scan_room(lambda index: [*ROOM, *panels])
    regions = find_mirrors(views, 2.0)
    (verified,) = (region for region in regions if region.is_verified)
    assert verified.plane.normal @ panels[0].axes[2] > np.cos(np.radians(1.5))
    assert abs(verified.plane.to_local_coordinates(np.array([panels[0].centre_m]))[0, 2]) < 0.02
    assert measure_overlap(views, [verified])[1] > 0.85
    assert measure_overlap(views, regions, margin_cells=1)[0] > 0.95


def test_standing_mirror_is_unverified_if_its_reflection_was_not_scanned():
    views = scan_room(lambda index: [*ROOM, STANDING_MIRROR, BORDER], FORWARD_POSES)
    regions = find_mirrors(views, 2.0)
    assert [region.is_verified for region in regions] == [False]
    assert min(measure_overlap(views, regions)) > 0.8


DOORWAY_WALL = replace(FRONT_WALL, centre_m=(0, 2, 0), size_m=(4.4, 5.2), hole_m=(0.9, 4))
WINDOW_WALL = replace(FRONT_WALL, hole_m=(0.8, 1))


def get_person(index):
    return Panel((0.25 * index - 0.8, 1.2, 0.85), (0.35, 1.7), colour=(180, 60, 60))


@pytest.mark.parametrize(
    "get_panels",
    [
        lambda index: [*SHELL, *FURNITURE, DOORWAY_WALL],
        lambda index: [*SHELL, WINDOW_WALL],
        lambda index: [*SHELL, *FURNITURE, DOORWAY_WALL, get_person(index)],
        lambda index: [*ROOM, BORDER],
        lambda index: [*ROOM, Panel((0, 1.5, 0.01), (1, 0.8), lean_degrees=90, is_mirror=True)],
    ],
    ids=["doorway", "window", "person at a doorway", "empty picture frame", "glossy floor"],
)
def test_other_apertures_are_not_mirrors(get_panels):
    assert find_mirrors(scan_room(get_panels), 2.0) == []


def test_doorway_between_identical_blank_rooms_is_not_verified():
    panels = [replace(panel, contrast=0) for panel in (*SHELL, DOORWAY_WALL)]
    assert not any(region.is_verified for region in find_mirrors(scan_room(lambda index: panels), 2.0))


def test_frames_without_depth_have_no_mirror():
    assert find_mirrors(scan_room(lambda index: [Panel((0, 0, 0), (0, 0))], FORWARD_POSES[:2]), 2.0) == []


@pytest.mark.parametrize("pose", [(0, 0, 90), (0.9, 1.2, 150), (0.1, 1.8, 20), (0, 0, -90), (0, 3, -90)])
def test_region_mask_and_depth_match_ray_tracing(pose):
    corner_m = WALL_MIRROR.centre_m - (np.array(WALL_MIRROR.size_m) / 2 - 0.01) @ WALL_MIRROR.axes[:2]
    plane = Plane(corner_m, WALL_MIRROR.axes, np.zeros(0, int))
    region = SpecularRegion(plane=plane, cell_size_m=0.02, cell_mask=np.ones((50, 40), bool))
    occluder = Panel((0, 1.5, 1.3), (0.2, 2))
    views = scan_room(lambda index: [*SHELL, WALL_MIRROR, occluder], [pose])
    ((frame, expected_mask),) = views.mirror_masks.items()
    expected_mask &= pose[1] < 2  # the region has only a front
    depth_m = views.read_lidar(frame).depth_m

    assert region.is_visible_in(frame) == expected_mask.any()
    assert (region.compute_mask(frame, depth_m) != expected_mask).sum() <= 2
    assert (region.compute_mask(frame, depth_m, margin_cells=2).sum() > expected_mask.sum()) == expected_mask.any()
    points_m = frame.camera.unproject_depth(region.overlay_depth(frame, depth_m))
    assert (abs(points_m[expected_mask, 1] - 1.97) > 1e-4).sum() <= 2
