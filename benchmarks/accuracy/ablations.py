"""The ablation study: the scores without each component, on a tuning room and on real captures."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from benchmarks.accuracy.results import rerun_stage
from benchmarks.accuracy.scoring import ComparedMethods, score_methods
from benchmarks.accuracy.tables import format_score
from splatlabel.common.labels.edge_refinement import EdgeRefinement
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.job import Job
from splatlabel.common.stereo.estimator import StereoDepth
from splatlabel.stages.evaluate.candidates import CandidateRenderer
from splatlabel.stages.evaluate.held_out import score_held_out

FIT_STEP_COUNT = 500
ROOM_COLUMNS = ("L1", "Surfaces", "Edges", "Normals °", "Coverage", "Reflected", "Ultrawide L1", "Ultrawide coverage")
CAPTURE_COLUMNS = ("L1", "Median", "PSNR")


@dataclass(frozen=True, kw_only=True)
class Ablation:
    fuse_settings: dict[str, Any] = field(default_factory=dict)
    """`fuse` runs again only if this is not empty."""
    fit_settings: dict[str, Any] = field(default_factory=dict)
    patches: dict[str, Any] = field(default_factory=dict)
    """Replacements by dotted name, for a component that has no setting. Each must be looked up at call time."""
    needs_refit: bool = True
    needs_ultrawide: bool = False


ABLATIONS = {
    "Nothing": Ablation(needs_refit=False),
    "Pose refinement": Ablation(fuse_settings={"refine_poses": False}),
    "Sensor calibration": Ablation(
        fuse_settings={"refine_poses": True},
        patches={
            f"splatlabel.stages.fuse.alignment.calibration_prior._MIN_{part}_SIGNIFICANCE": float("inf")
            for part in ("IMAGING", "DEPTH")
        },
    ),
    "Ultrawide calibration": Ablation(
        fuse_settings={"refine_poses": True},
        patches={
            "splatlabel.stages.fuse.alignment.ultrawide_calibration._MOUNT_SIGMA": 1e-9,
            "splatlabel.stages.fuse.alignment.ultrawide_calibration._LAG_SIGMA_S": 1e-9,
        },
        needs_ultrawide=True,
    ),
    "Ultrawide stereo": Ablation(
        fuse_settings={"refine_poses": True},
        patches={"splatlabel.stages.fuse.ultrawide.completion._MAX_KEYFRAME_COUNT": 0},
        needs_ultrawide=True,
    ),
    "Stereo before fusion": Ablation(fuse_settings={"sweep": False}),
    "TSDF weighting": Ablation(fuse_settings={"weigh": False}),
    "Plane fitting and opening closure": Ablation(fuse_settings={"flatten": False}),
    "Opening closure": Ablation(fuse_settings={"close_openings": False}),
    "Depth tolerance": Ablation(fit_settings={"slack": 0}),
    "Exposure compensation": Ablation(patches={"splatlabel.stages.fit.losses.compute_exposure_gains": lambda *_: 1}),
    "Stereo after the fit": Ablation(
        patches={
            "splatlabel.common.labels.composition._run_stereo": lambda _, depth_m, *__: StereoDepth.from_prior(depth_m)
        },
        needs_refit=False,
    ),
    "Edge refinement": Ablation(
        patches={
            "splatlabel.common.labels.composition.refine_edges": lambda depth_m, _: EdgeRefinement.create_identity(
                depth_m.shape
            )
        },
        needs_refit=False,
    ),
    "Depth layer separation": Ablation(
        patches={"splatlabel.common.splat.depth_layers.SINGLE_LAYER_RELATIVE_STD": 1e6}, needs_refit=False
    ),
}


def run_ablations(job: Job[Any], score_variant: Callable[[Job[Any]], list[str]]) -> Iterator[list[str]]:
    """Yield one table row per ablation. `job` has been fused and fitted in `FIT_STEP_COUNT` steps, without ablation."""
    has_ultrawide = job.has_input("fuse", artifacts.get_image_table_name("ultrawide"))
    for name, ablation in ABLATIONS.items():
        if ablation.needs_ultrawide and not has_ultrawide:
            continue
        with ExitStack() as stack:
            for target, replacement in ablation.patches.items():
                stack.enter_context(patch(target, replacement))
            variant = rerun_stage(job, "fuse", **ablation.fuse_settings) if ablation.fuse_settings else job
            if ablation.needs_refit:
                variant = rerun_stage(variant, "fit", steps=FIT_STEP_COUNT, **ablation.fit_settings)
            cells = score_variant(variant)
        yield [name, *cells]


def score_room(job: Job[Any]) -> list[str]:
    """Return the cells of `ROOM_COLUMNS`."""
    wide_scores, ultrawide_scores = (
        table.candidates["splat"] for table in score_methods(ComparedMethods(job)).values()
    )
    metrics = ("l1_mm", "surface_l1_mm", "edge_l1_mm", "normal_degrees", "coverage", "reflected")
    wide_cells = [format_score(wide_scores, metric) for metric in metrics]
    return [*wide_cells, format_score(ultrawide_scores, "l1_mm"), format_score(ultrawide_scores, "coverage")]


def score_capture(job: Job[Any]) -> list[str]:
    """Return the cells of `CAPTURE_COLUMNS`, from the held-out wide views."""
    renderer = CandidateRenderer(job)
    held_out = score_held_out(renderer, [frame for frame in renderer.views.get_chosen_frames("wide") if frame.held_out])
    depth_scores = held_out.lidar_metrics.compute_score_table().candidates["splat"]
    psnr_db = held_out.colour_scores.candidates["wide"]["psnr_db"]
    return [f"{value:.1f}" for value in (depth_scores["own_l1_mm"], depth_scores["median_mm"], psnr_db)]
