"""Settings for short runs, and access to their results."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from splatlabel.cli import main
from splatlabel.common.pipeline import artifacts
from splatlabel.common.storage import keys
from splatlabel.simulate import Simulation

SMALL_SCAN = Simulation(seed=3, seconds=4, fps=20, size=384)
SMALL_OPTIONS = ["--min-frames", "5", "--set", "select.label_size=336", "--set", "select.hold_out_every_s=3"]
SMALL_OPTIONS += ["--set", "fit.image_size=224", "--set", "fit.steps=200"]
TINY_OPTIONS = [*SMALL_OPTIONS, "--set", "select.window_s=0.5", "--set", "fit.steps=10", "--set", "fuse.voxel_m=0.04"]
TINY_OPTIONS += ["--set", "evaluate.max_frames=2"]
MINIMAL_SETTINGS = ["select.min_frames=2", "select.window_s=0.5", "select.label_size=128", "select.hold_out_every_s=0"]
MINIMAL_SETTINGS += ["fit.steps=2", "fit.image_size=64", "fuse.voxel_m=0.05", "evaluate.max_frames=1"]
MINIMAL_SETTINGS += ["fuse.max_volume_mb=32"]  # zeroing the default volume takes a fifth of such a run
"""Settings for `simulate_minimal_scans`."""
MINIMAL_OPTIONS = ["--preset=offline", *(f"--set={setting}" for setting in MINIMAL_SETTINGS)]
QUICK_OPTIONS = ["--preset=offline", "--set=select.label_size=320", "--set=fit.steps=40", "--set=fit.image_size=160"]
"""Options for the scenes of `tests.support.exports`."""


@dataclass
class CliResult:
    exit_code: int
    out: str
    err: str

    @property
    def executed_stages(self):
        """The stages that ran rather than being up to date."""
        return [line.split()[0] for line in self.err.splitlines() if line.startswith("  ") and line.endswith(" s)")]

    def assert_input_error(self, *phrases):
        """Assert exit code 2 and exactly one error message, which contains every phrase."""
        messages = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert (self.exit_code, len(messages)) == (2, 1), self.err
        assert "Traceback" not in self.err
        for phrase in phrases:
            assert phrase in messages[0]


@dataclass(frozen=True)
class PipelineOutput:
    """One segment of a local store."""

    root: Path
    segment: str

    def read_record(self, name):
        return json.loads((self.root / keys.get_record_key(self.segment, name)).read_text())

    def get_file_path(self, stage, name):
        return self.root / self.read_record(stage)["files"][name]["key"]

    def open_layer(self, name):
        from splatlabel.common.rrd.reader import LayerFile

        return LayerFile(self.root / keys.get_layer_key(name, self.segment))

    @property
    def layer_paths(self):
        return {path.parent.name: path for path in self.root.glob(keys.get_layer_key("*", self.segment))}

    @property
    def fingerprints(self):
        """The distinct fingerprints that the derived layers carry."""
        layers = self.read_record("publish")["facts"]["layers"]
        return {self.open_layer(name).read_static(f"/__properties/layer_{name}")["fingerprint"][0] for name in layers}

    @property
    def scores(self):
        return self.read_record("publish")["facts"]["scores"]

    def load_selected_frames(self, stream="wide"):
        """Return the frames of `stream` that `select` chose."""
        from splatlabel.common.scan.frames import load_frames

        frames = load_frames(self.get_file_path("select", artifacts.FRAMES))
        return [frame for frame in frames if frame.stream == stream and frame.chosen]

    @property
    def frame_names(self):
        from splatlabel.common.rrd import entities

        times_ns, names = self.open_layer("video_wide").read_values(entities.get_video_entity("wide"), "frame_name")
        return dict(zip(times_ns, names, strict=True))

    @property
    def selection_hashes(self):
        """The SHA-256 of each output of `select`, except the frame names."""
        files = self.read_record("select")["files"]
        return {name: file["sha256"] for name, file in files.items() if name != artifacts.FRAME_NAMES}

    def copy(self, root):
        return PipelineOutput(shutil.copytree(self.root, root), self.segment)


def simulate_minimal_scans(root, scan_count):
    from splatlabel.simulate.scan import simulate_scan

    for seed in range(scan_count):
        simulate_scan(str(root), Simulation(seed=seed, seconds=2, fps=5, size=128, ultrawide=False, laser=False))
    return root


def run_pipeline(source, root, options):
    assert main(["run", str(source), "--out", str(root), "--device", "cpu", *map(str, options)]) == 0
    return PipelineOutput(root, next((root / keys.SEGMENTS).iterdir()).name)
