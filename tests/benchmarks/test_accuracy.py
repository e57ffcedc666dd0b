"""The accuracy benchmark, on small scans."""

import json
import pkgutil
import sys
from functools import partial

import pytest

from benchmarks.accuracy import __main__ as benchmark
from benchmarks.accuracy import ground_truth, results
from benchmarks.accuracy.ablations import ABLATIONS
from benchmarks.accuracy.scoring import ComparedMethods, score_methods
from benchmarks.accuracy.simulated_networks import refit_with_simulated_networks
from splatlabel.config.settings import resolve_settings
from splatlabel.simulate import Simulation
from splatlabel.simulate.scan import simulate_scan

FAST_OVERRIDES = {
    "select": {"min_frames": 2, "label_size": 168, "window_s": 0.3},
    "fit": {"steps": 10, "image_size": 128},
}


def test_scores_only_corpus_scans_with_laser_depth(tmp_path, monkeypatch, capsys):
    corpus = str(tmp_path / "scans")
    simulation = Simulation(seconds=2, fps=10, size=256)
    segment = simulate_scan(corpus, simulation)
    simulate_scan(corpus, simulation.model_copy(update={"laser": False}))
    monkeypatch.setattr(benchmark, "label_scan", lambda *arguments: results.label_scan(*arguments[:-1], FAST_OVERRIDES))
    monkeypatch.setattr(results, "fit_baseline", partial(results.fit_baseline, steps=2))
    monkeypatch.setattr(ground_truth, "get_simulation_rig", lambda _: None)  # as for a real scan
    monkeypatch.setattr(sys, "argv", ["", f"--corpus={corpus}", "--preset=offline", f"--out={tmp_path}"])
    benchmark.main()
    scores = json.loads((tmp_path / "corpus.json").read_text())
    stdout = capsys.readouterr().out
    assert list(scores) == [segment]
    candidates = scores[segment]["wide"]["candidates"]
    assert set(candidates) == {"raw_lidar", "per_frame", "tsdf", "baseline", "splat"}
    assert f"| {candidates['splat']['l1_mm']:.1f} |" in stdout
    assert "Ultrawide L1 / plain TSDF's" in stdout

    monkeypatch.setattr(results, "fit_baseline", None)
    benchmark.main()
    assert capsys.readouterr().out == stdout, "the baseline's splat is cached"


def test_splat_is_more_accurate_than_simulated_networks(labelled_output, tmp_path):
    output = labelled_output.copy(tmp_path / "out")
    job = refit_with_simulated_networks(results.open_results(output.root, output.segment), steps=150, image_size=336)
    scores = score_methods(ComparedMethods(job))["wide"].candidates
    assert scores["splat"]["l1_mm"] < 0.7 * scores["per_frame"]["l1_mm"]
    assert scores["splat"]["normal_degrees"] < 6


@pytest.mark.parametrize(
    ("target", "replacement"),
    [pytest.param(*item, id=item[0]) for ablation in ABLATIONS.values() for item in ablation.patches.items()],
)
def test_ablation_patch_target_exists(target, replacement):
    original = pkgutil.resolve_name(target)
    assert type(original) is type(replacement)
    assert original != replacement


@pytest.mark.parametrize("name", [name for name in ABLATIONS if name != "Nothing"])
def test_ablation_differs_from_default_pipeline(name):
    ablation = ABLATIONS[name]
    settings = resolve_settings("offline", {"fuse": ablation.fuse_settings, "fit": ablation.fit_settings})
    assert ablation.patches or settings != resolve_settings("offline", {})
