"""Stores of many scans, derived from one real scan's records, and a browser for their reports."""

import json
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from splatlabel.common.pipeline.artifacts import PREVIEW
from splatlabel.common.storage.keys import get_preview_key, get_record_key

_CHROMIUM_OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--disable-component-update",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


class ScanRecordFactory:
    """Creates the files of further scans, by store key, from the `PipelineOutput` of a labelled scan."""

    def __init__(self, output):
        self._outcome_json = json.dumps(output.read_record("outcome"))
        self._manifest_json = json.dumps(output.read_record("publish"))
        self._preview_jpeg = (output.root / get_preview_key(output.segment)).read_bytes()

    def create_labelled_scan(
        self, segment, *, median_error_mm=1.0, flags=(), has_laser=True, moving_fraction=0.0, **request
    ):
        """Set the splat's median error against held-out LiDAR to `median_error_mm`, and scale its others by it."""
        manifest = json.loads(self._manifest_json)
        manifest["files"] = {PREVIEW: manifest["files"][PREVIEW]}  # these stores have no layers
        scores = manifest["facts"]["scores"]
        for table in scores.values():
            splat_scores = table["candidates"].get("splat", {})
            for metric in splat_scores:
                if metric.endswith(("_mm", "absrel")):
                    splat_scores[metric] *= median_error_mm
        scores["held_out_lidar"]["candidates"]["splat"]["median_mm"] = median_error_mm
        manifest["facts"]["flags"] = list(flags)
        manifest["facts"]["moving_fraction"] = moving_fraction
        if not has_laser:
            del scores["laser"]
        return self.create_outcome(segment, "labelled", "publish", "", **request) | {
            get_record_key(segment, "publish"): json.dumps(manifest, indent=1).encode(),
            get_preview_key(segment): self._preview_jpeg,
        }

    def create_outcome(self, segment, status, stage, reason, *, source="s3://bucket/corpus", overrides=None):
        outcome = json.loads(self._outcome_json) | {"status": status, "stage": stage, "reason": reason}
        outcome["request"]["source"] |= {"segment": segment, "uri": source}
        outcome["request"]["overrides"] = overrides or {}
        return {get_record_key(segment, "outcome"): json.dumps(outcome, indent=1).encode()}


def write_files(root, files):
    """Write `files`, which maps relative paths to bytes, under `root`, and return `root`."""
    for key, content in files.items():
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(content)
    return root


@contextmanager
def launch_chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert executable, "chromium is not on PATH; `make test` installs it"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_OFFLINE_FLAGS) as browser,
    ):
        yield browser
