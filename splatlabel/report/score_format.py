"""The display names and number formats of the scores."""

from typing import NamedTuple


class ScoreFormat(NamedTuple):
    title: str
    format_spec: str

    def format_value(self, value: float | None) -> str:
        return "-" if value is None else format(value, self.format_spec)


REFERENCE_TITLES = {
    "laser": "Against the laser",
    "held_out_lidar": "Against high-confidence LiDAR of held-out frames",
    "held_out_colour": "Against photographs of held-out frames",
    "lidar": "Against high-confidence LiDAR of the labelled frames (agreement, not accuracy)",
    "default_mask": "Pixels that have a label, and that the default mask keeps",
}
CANDIDATE_NAMES = {"raw_lidar": "raw LiDAR", "per_frame": "per-frame depth", "mesh": "mesh render", "splat": "splat"}
SCORE_FORMATS = {
    "l1_mm": ScoreFormat("L1 mm", ".1f"),
    "rmse_mm": ScoreFormat("RMSE mm", ".1f"),
    "absrel": ScoreFormat("AbsRel", ".4f"),
    "delta1": ScoreFormat("δ1", ".1%"),
    "median_mm": ScoreFormat("median mm", ".1f"),
    "scale": ScoreFormat("scale", ".4f"),
    "coverage": ScoreFormat("coverage", ".1%"),
    "own_l1_mm": ScoreFormat("own L1 mm", ".1f"),
    "edge_l1_mm": ScoreFormat("edge L1 mm", ".1f"),
    "surface_l1_mm": ScoreFormat("surface L1 mm", ".1f"),
    "normal_degrees": ScoreFormat("normals °", ".1f"),
    "normal_within_11": ScoreFormat("normals <11.25°", ".1%"),
    "trusted": ScoreFormat("trusted", ".1%"),
    "wrong": ScoreFormat("wrong", ".2%"),
    "boundary_recall": ScoreFormat("boundary recall", ".1%"),
    "boundary_precision": ScoreFormat("boundary precision", ".1%"),
    "psnr_db": ScoreFormat("PSNR dB", ".1f"),
}
"""By metric, in display order."""
