"""Refine the poses, fuse the depth maps into a TSDF mesh, and ray-cast the mesh into the ultrawide views."""

from typing import Annotated, Literal

from pydantic import Field

from splatlabel.common.pipeline.stage import Resources, Settings, Stage


class FuseSettings(Settings):
    voxel_m: Annotated[float, Field(ge=0.001, le=0.5)] | Literal["auto"] = "auto"
    """TSDF voxel size in metres. `auto` scales with the median depth. It grows to fit `max_volume_mb`."""
    max_volume_mb: int = Field(400, ge=8)
    """Memory limit of the TSDF volume, in MiB."""
    refine_poses: bool = True
    """Refine the poses and calibrate the sensors by bundle adjustment on colour and depth, with loop closure."""
    depth_scale: Annotated[float, Field(ge=0.5, le=2)] | Literal["auto"] = "auto"
    """Known factor from the LiDAR's depth to true depth. `auto` weighs the LiDAR's scale against the tracker's."""
    sweep: bool = True
    """Refine each view's depth by multi-view stereo before fusion."""
    weigh: bool = True
    """Weight each pixel in the TSDF by its LiDAR confidence, range and angle of incidence."""
    flatten: bool = True
    """Project planar regions of the mesh onto fitted planes, and constrain their Gaussians to those planes."""
    close_openings: bool = True
    """Find mirrors and, with `flatten`, dark screens in walls, and close them with planar patches."""


STAGE = Stage(
    name="fuse",
    version=6,
    upstream=("select", "depth"),
    settings=FuseSettings,
    node_type="cpu",
    resources=Resources(cpus=4, memory_gb=6),
)
