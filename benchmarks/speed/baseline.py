"""Times the gauss-surf baseline's fit and render on a labelled scan. Prints its seconds, its L1 and splatlabel's."""

import sys
import time
from pathlib import Path

from benchmarks.accuracy.results import open_results
from benchmarks.accuracy.scoring import ComparedMethods, score_methods
from benchmarks.gauss_surf_baseline import fit_baseline
from splatlabel.common import allocator
from splatlabel.common.array_types import Float32Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.image import codecs
from splatlabel.common.scan.views import Views


def _encode_labels(labels: tuple[Float32Array, Float32Array]) -> bool:
    depth_m, normals = labels
    return bool(codecs.encode_depth(depth_m) and codecs.encode_normals(normals))


def main(store_directory: str, segment: str, scale: str) -> None:
    job = open_results(Path(store_directory), segment)
    start_s = time.monotonic()
    splat = fit_baseline(job, scale=float(scale), device=job.device)
    frames = [
        frame for frame in Views(job).frames if frame.stream == "ultrawide" or (frame.stream == "wide" and frame.chosen)
    ]
    assert all(parallel_map(_encode_labels, (splat.render(frame.camera) for frame in frames)))
    elapsed_s = time.monotonic() - start_s
    scores = score_methods(ComparedMethods(job, splat))["wide"].candidates
    print(elapsed_s, scores["baseline"]["l1_mm"], scores["splat"]["l1_mm"])


if __name__ == "__main__":
    allocator.configure_allocator()
    main(*sys.argv[1:])
