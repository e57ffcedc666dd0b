"""Scores as Markdown tables."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from benchmarks.accuracy.scoring import ScanScores
from splatlabel.common.pipeline.artifacts import ScoreTable
from splatlabel.common.scan.frames import CAMERAS, Stream

METHOD_TITLES = {
    "raw_lidar": "Raw LiDAR",
    "per_frame": "Per-frame depth",
    "tsdf": "Plain TSDF",
    "baseline": "gauss-surf baseline",
    "splat": "**splatlabel**",
}
_COLUMNS = {
    "l1_mm": ("L1", ".1f"),
    "rmse_mm": ("RMSE", ".1f"),
    "surface_l1_mm": ("Surfaces", ".1f"),
    "edge_l1_mm": ("Edges", ".1f"),
    "normal_degrees": ("Normals °", ".1f"),
    "coverage": ("Coverage", ".1%"),
    "edge_coverage": ("At edges", ".1%"),
    "own_l1_mm": ("Own L1", ".1f"),
    "filled_l1_mm": ("All pixels", ".1f"),
    "views_mm": ("Between views", ".1f"),
    "reflected": ("Reflected", ".0%"),
}
"""The title and format specification of each metric."""


def format_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def format_score(scores: Mapping[str, float | None], metric: str) -> str:
    _, format_spec = _COLUMNS[metric]
    return "" if scores.get(metric) is None else format(scores[metric], format_spec)


def format_methods_table(scans: Mapping[str, ScanScores], stream: Stream) -> str:
    tables = {scan_name: scores[stream] for scan_name, scores in scans.items() if stream in scores}
    metrics = [metric for metric in _COLUMNS if any(metric in table.candidates["splat"] for table in tables.values())]
    rows = []
    for scan_name, table in tables.items():
        scan_title = scan_name if table.shared is None else f"{scan_name} ({table.shared:.0%} shared)"
        for index, method in enumerate(method for method in METHOD_TITLES if method in table.candidates):
            cells = [format_score(table.candidates[method], metric) for metric in metrics]
            rows.append([scan_title if index == 0 else "", METHOD_TITLES[method], *cells])
    return format_markdown(["Scan", "Method", *(_COLUMNS[metric][0] for metric in metrics)], rows)


def append_mean(scans: Mapping[str, ScanScores]) -> dict[str, ScanScores]:
    """Return `scans` and an entry "Mean", which averages each score over the scans that have it."""
    mean_scores = {
        stream: _average_tables(tables)
        for stream in CAMERAS
        if (tables := [scores[stream] for scores in scans.values() if stream in scores])
    }
    return {**scans, "Mean": mean_scores}


def _average_tables(tables: Sequence[ScoreTable]) -> ScoreTable:
    samples: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for table in tables:
        for method, scores in table.candidates.items():
            for metric, value in scores.items():
                if value is not None:
                    samples[method][metric].append(value)
    return ScoreTable(
        frames=sum(table.frames for table in tables),
        candidates={
            method: {metric: fmean(values) for metric, values in values_by_metric.items()}
            for method, values_by_metric in samples.items()
        },
    )


def format_targets_table(scans: Mapping[str, ScanScores]) -> str:
    """Return one row per target and one column per scan. A value that misses its target is bold."""
    columns = [_check_targets(scores) for scores in scans.values()]
    rows = [[*target, *(column.get(target, "") for column in columns)] for target in max(columns, key=len)]
    return format_markdown(["Measure", "Target", *scans], rows)


def _check_targets(scores: ScanScores) -> dict[tuple[str, str], str]:
    """Return the formatted values, keyed by measure and limit."""
    splat, lidar, tsdf, baseline = (
        scores["wide"].candidates[method] for method in ("splat", "raw_lidar", "tsdf", "baseline")
    )
    upper_bounds = {
        "L1 / raw LiDAR's": (splat["l1_mm"] / lidar["l1_mm"], 0.5),
        "L1 / plain TSDF's": (splat["l1_mm"] / tsdf["l1_mm"], 0.5),
        "L1 / gauss-surf baseline's": (splat["l1_mm"] / baseline["l1_mm"], 0.5),
        "L1 on surfaces, mm": (splat["surface_l1_mm"], 5),
        "L1 at edges / raw LiDAR's": (splat["edge_l1_mm"] / lidar["edge_l1_mm"], 0.6),
        "RMSE / raw LiDAR's": (splat["rmse_mm"] / lidar["rmse_mm"], 1),
        "Normal error, degrees": (splat["normal_degrees"], 5),
        "L1 of the most trusted 80% / that of all labels": (splat["trusted_l1_mm"] / splat["own_l1_mm"], 1 / 3),
        "The same, if the true error ranked them": (splat["best_l1_mm"] / splat["own_l1_mm"], 1 / 3),
    }
    lower_bounds = {
        "Coverage, %": (100 * splat["coverage"], 99),
        "Coverage at edges, %": (100 * splat["edge_coverage"], 97),
    }
    if "ultrawide" in scores:
        splat, tsdf = (scores["ultrawide"].candidates[method] for method in ("splat", "tsdf"))
        upper_bounds["Ultrawide L1 / plain TSDF's"] = splat["l1_mm"] / tsdf["l1_mm"], 0.5
        lower_bounds["Ultrawide coverage / plain TSDF's"] = splat["coverage"] / tsdf["coverage"], 1
    return {
        (measure, f"{symbol} {limit:.2g}"): f"{value:.2f}" if sign * value <= sign * limit else f"**{value:.2f}**"
        for symbol, sign, bounds in (("≤", 1, upper_bounds), ("≥", -1, lower_bounds))
        for measure, (value, limit) in bounds.items()
    }
