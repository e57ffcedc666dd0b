"""The results as a Markdown table. A row whose measurement is missing reads "not measured"."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.gpu.workload import Workload

type Results = dict[str, Any]
NOT_MEASURED = "not measured"
_MEMORY_TARGET = "under 16 GB"
_DEVICE_NOTES = {
    "cpu": "These figures are a CPU's, to which the targets do not apply.",
    "cuda": "The networks are compiled, and `fit` and `render` use CUDA graphs, unless a row says otherwise.",
}


class Row(NamedTuple):
    name: str
    format_cell: Callable[[Results], str]
    """Raises `KeyError` if a measurement is missing."""
    target: str = ""


def format_table(results: Results, workload: Workload, device: str) -> str:
    lines = [
        f"{results.get('hardware', 'Unknown hardware')}.",
        f"{workload.view_count} wide views of {workload.wide_size} pixels and {workload.view_count} ultrawide of "
        f"{workload.ultrawide_size}; PromptDA {workload.promptda_size} and MoGe-2 {workload.moge_size} at "
        f"{workload.token_count} tokens, with random weights.",
        _DEVICE_NOTES[device],
        "",
        "| What | Measured | Target on an H100 |",
        "|---|---|---|",
    ]
    graph_rows = _create_graph_rows() if device == "cuda" else []
    for row in _create_splat_rows() + graph_rows + _create_network_rows(workload) + _create_device_rows(workload):
        try:
            cell = row.format_cell(results)
        except KeyError:
            cell = NOT_MEASURED
        lines.append(f"| {row.name} | {cell} | {row.target} |")
    return "\n".join(lines)


def _sum_seconds(measurement: Results) -> float:
    return sum(measurement["seconds"].values())


def _format_seconds(measurement: Results) -> str:
    stage_seconds = " + ".join(f"{seconds:.1f}" for seconds in measurement["seconds"].values())
    return f"{_sum_seconds(measurement):.1f} s ({stage_seconds})"


def _format_fit(measurement: Results) -> str:
    return f"{_format_seconds(measurement)}, {measurement['gaussian_count']:,} Gaussians"


def _create_splat_rows() -> list[Row]:
    def format_baseline(results: Results) -> str:
        sample = "{sampled_step_count} of {step_count} steps and a sample of the frames".format(**results["baseline"])
        return f"{_format_fit(results['baseline'])}; extrapolated from {sample}"

    return [
        Row("`fit` plus `render`", lambda results: _format_fit(results["splat"]), "at most 12 s"),
        Row("Mean error of the wide depth labels", lambda results: f"{results['splat']['l1_mm']:.2f} mm"),
        Row("The gauss-surf baseline", format_baseline),
        Row(
            "Speed-up over the baseline",
            lambda results: f"{_sum_seconds(results['baseline']) / _sum_seconds(results['splat']):.1f}x, extrapolated",
            "at least 10x",
        ),
    ]


def _create_graph_rows() -> list[Row]:
    def format_launches(results: Results) -> str:
        return f"{results['step_calls']['launches'] / results['step_calls']['steps']:.1f}"

    return [
        Row(
            "`fit` plus `render` without CUDA graphs",
            lambda results: f"{_format_fit(results['eager_splat'])}, {results['eager_splat']['l1_mm']:.2f} mm",
        ),
        Row("Launches from Python per training step", format_launches, "at most 20"),
        Row(
            "Host synchronisations",
            lambda results: "{synchronisations} in {steps} steps".format(**results["step_calls"]),
            "none in a step",
        ),
    ]


def _create_network_rows(workload: Workload) -> list[Row]:
    rounding = "{difference_mm:.2f} mm, on random depth with a standard deviation of {deviation_mm:.0f} mm"
    sample = f"extrapolated from {workload.eager_frame_count} of each camera's {workload.view_count} frames"
    return [
        Row("`depth` plus `normals`", lambda results: _format_seconds(results["networks"]), "at most 22 s"),
        Row("PromptDA alone", lambda results: f"{results['promptda']['frame_ms']:.1f} ms per frame"),
        Row("PromptDA's mean difference from float32", lambda results: rounding.format(**results["promptda"])),
        Row(
            "Both networks under eager autocast, frame by frame",
            lambda results: f"{results['eager_networks']:.1f} s; {sample}",
        ),
    ]


def _create_device_rows(workload: Workload) -> list[Row]:
    def format_utilisation(results: Results) -> str:
        networks, splat = results["networks"], results["splat"]
        if networks["utilisation"] is None or splat["utilisation"] is None:
            return f"{NOT_MEASURED}: install nvidia-ml-py"
        busy_s = networks["utilisation"] * _sum_seconds(networks) + splat["utilisation"] * _sum_seconds(splat)
        mean = busy_s / (_sum_seconds(networks) + _sum_seconds(splat))
        return f"{mean:.0%} (networks {networks['utilisation']:.0%}, splat {splat['utilisation']:.0%})"

    def format_memory(results: Results) -> str:
        networks_gb, splat_gb = results["networks"]["peak_gb"], results["splat"]["peak_gb"]
        return f"{max(networks_gb, splat_gb):.1f} GB (networks {networks_gb:.1f}, splat {splat_gb:.1f})"

    return [
        Row(
            "Model loading and compilation, once per process",
            lambda results: "networks {networks[warm_up_s]:.0f} s, splat {splat[warm_up_s]:.0f} s".format(**results),
        ),
        Row(f"Utilisation in the four stages, over {workload.segment_count} scans", format_utilisation, "at least 85%"),
        Row("Peak memory", format_memory, _MEMORY_TARGET),
        Row(
            f"Peak memory of `fit` and `render` on a scan {workload.long_scan_factor}x as long",
            lambda results: f"{results['long_scan']['peak_gb']:.1f} GB",
            _MEMORY_TARGET,
        ),
    ]
