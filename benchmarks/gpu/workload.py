"""The sizes of the benchmark's scan, networks and samples."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Workload:
    view_count: int
    """Views of each camera, at 10 Hz."""
    wide_size: int
    """Long side in pixels of the wide views and of PromptDA's input."""
    ultrawide_size: int
    voxel_scale: float
    """Factor on the vertex spacing of both meshes."""
    promptda_size: str
    """A size name of `tests.support.random_weights`."""
    moge_size: str
    token_count: int
    fit_settings: dict[str, int]
    """The settings that differ from the `quality` preset."""
    segment_count: int
    long_scan_factor: int
    """Length of the long scan, as a multiple of `view_count`."""
    warm_up_view_count: int
    eager_frame_count: int
    """Frames of each network and camera from which the eager baseline is extrapolated."""
    timed_batch_count: int
    """Batches with which PromptDA alone is timed."""
    baseline_resolution_scale: float
    """Factor on the gauss-surf baseline's training resolutions."""
    baseline_step_stride: int
    """Every n-th step of the gauss-surf baseline is run. With an even stride, none of them densifies."""
    baseline_frame_count: int
    """Frames of each camera from which the gauss-surf baseline's rendering is extrapolated."""

    def create_warm_up_workload(self) -> "Workload":
        """Return a workload that loads the models and compiles every image size, at the least cost."""
        return replace(self, view_count=self.warm_up_view_count, fit_settings={"steps": 12})


MEDIAN_WORKLOAD = Workload(
    view_count=650,
    wide_size=1008,
    ultrawide_size=640,
    voxel_scale=1,
    promptda_size="large",
    moge_size="large",
    token_count=3600,
    fit_settings={},
    segment_count=2,
    long_scan_factor=3,
    warm_up_view_count=16,
    eager_frame_count=32,
    timed_batch_count=8,
    baseline_resolution_scale=1,
    baseline_step_stride=10,
    baseline_frame_count=128,
)
SMALL_WORKLOAD = Workload(
    view_count=4,
    wide_size=112,
    ultrawide_size=64,
    voxel_scale=4,
    promptda_size="tiny",
    moge_size="small",
    token_count=16,
    fit_settings={"steps": 8},
    segment_count=2,
    long_scan_factor=2,
    warm_up_view_count=2,
    eager_frame_count=1,
    timed_batch_count=1,
    baseline_resolution_scale=0.1,
    baseline_step_stride=500,
    baseline_frame_count=2,
)
