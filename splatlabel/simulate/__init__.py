"""A seeded generator of scans in the corpus's format, with exact ground truth."""

from typing import Literal

from pydantic import Field

from splatlabel.common.pipeline.stage import Settings


class Simulation(Settings):
    seed: int = Field(0, ge=0, le=9_999_999)
    """Random seed for the room, the trajectory and all sensor errors."""
    seconds: float = Field(24.0, ge=1, le=1800)
    """Duration of the scan."""
    fps: int = Field(30, ge=1, le=60)
    """Frame rate of the wide camera and the LiDAR."""
    size: int = Field(960, ge=128, le=1920, multiple_of=16)
    """Long side of the wide video in pixels."""
    portrait: bool = False
    """Record in portrait orientation."""
    ultrawide: bool = True
    """Record the ultrawide camera, with lens distortion."""
    laser: bool = True
    """Record laser-scanner ground truth, with occlusion holes."""
    room_scale: float = Field(1.0, ge=0.7, le=2)
    """Scale factor for the room's side lengths, which are 3.8 to 6 m."""
    clutter: int = Field(0, ge=0, le=100)
    """Number of extra objects: boxes, poles and rugs on the floor, and pictures on the walls."""
    mirror: bool = False
    """Add a wall mirror, in which the LiDAR measures the reflected depth."""
    lidar_error: float = Field(1.0, ge=0, le=10)
    """Scale factor for the LiDAR noise."""
    lidar_memory_s: float = Field(0.0, ge=0, le=60)
    """Correlation time of the LiDAR noise. Correlated noise does not average out over neighbouring frames."""
    drift: float = Field(1.0, ge=0, le=10)
    """Scale factor for the pose drift."""
    pose_jump_m: float = Field(0.0, ge=0, le=10)
    """Size of a pose discontinuity halfway through the scan, as after relocalisation."""
    mount_error: float = Field(0.0, ge=0, le=10)
    """Scale factor for the ultrawide's calibration error, which at 1 is 0.3 degrees, 2 mm and 10 ms."""
    trajectory: Literal["orbit", "revisit", "desk", "close_up", "tripod"] = "orbit"
    """Camera path: orbit (a turn in 26 s), revisit (1.15 turns), or at a desk: desk (hand-held), close_up or tripod."""
    person: bool = False
    """Add a person who walks through the view and pauses."""
    hand: bool = False
    """Add a hand that repeatedly reaches into the view, at 0.3 to 0.7 m."""
    moved_box: bool = False
    """Add a box that is moved halfway through the scan."""
    gripper: bool = False
    """Add a gripper that is fixed to the camera, too near for the LiDAR, which measures the background there."""
    standing_mirror: bool = False
    """Add a tilted, free-standing mirror."""
    blank_walls: bool = False
    """Remove the texture of all walls."""
    glossy_floor: bool = False
    """Add a blurred Fresnel reflection to the floor's colour."""
    accumulated_drift_m: float = Field(0.0, ge=0, le=2)
    """Position drift that accumulates over the scan."""
    accumulated_drift_degrees: float = Field(0.0, ge=0, le=30)
    """Heading drift that accumulates over the scan."""
    tracker_scale_error: float = Field(0.0, ge=0, le=10)
    """Scale factor for the error of the tracked path's length, which at 1 is up to 1.2 percent."""
    focal_error: float = Field(0.0, ge=0, le=10)
    """Scale factor for the error of the recorded focal length, which at 1 is up to 1 percent."""
    registration_error: float = Field(0.0, ge=0, le=10)
    """Scale factor for the colour-to-depth misregistration, which at 1 is up to 0.4 degrees and 5 mm."""
    time_offset: float = Field(0.0, ge=0, le=10)
    """Scale factor for the time offset between the images and the poses, which at 1 is up to 75 ms."""
    rolling_shutter: float = Field(0.0, ge=0, le=10)
    """Scale factor for the readout time from the top row to the bottom row, which at 1 is up to 20 ms."""
    lidar_bias: float = Field(0.0, ge=0, le=10)
    """Scale factor for the LiDAR's constant offset and scale error, and its bias by range and angle of incidence."""
    lidar_near_error: float = Field(0.0, ge=0, le=5)
    """Scale factor for the LiDAR's bias under 25 cm, which at 1 is up to 35 mm."""
