"""Memory and thread counts stay within what a pod requests."""

import os
import threading

import numpy as np
import pyarrow as pa
import pytest
import rerun as rr

from splatlabel.common import concurrency
from splatlabel.common.rrd import writer
from splatlabel.common.rrd.reader import LayerFile


def test_reading_blobs_does_not_copy_their_chunk(tmp_path):
    """The corpus's converter puts 1,000 images in one chunk."""
    blobs = [np.random.default_rng(index).bytes(20_000) for index in range(999)]
    blob_column = rr.EncodedImage.columns(blob=writer.make_blob_array(blobs)).partition([1] * 500 + [0] + [1] * 499)
    writer.write_layer(tmp_path / "layer.rrd", "7", [writer.make_temporal_chunk("/image", range(1000), blob_column)])
    layer = LayerFile(tmp_path / "layer.rrd")
    allocated_bytes = pa.default_memory_pool().total_bytes_allocated()
    column = layer.read_blobs("/image", "EncodedImage:blob")
    assert pa.default_memory_pool().total_bytes_allocated() - allocated_bytes < 0.01 * sum(map(len, blobs))
    assert column.times_ns.tolist() == [*range(500), *range(501, 1000)]
    assert [column[row] for row in range(len(column))] == blobs


@pytest.mark.parametrize(("thread_limit", "expected_count"), [("2", 2), ("99", 64), ("", 64), ("0", 64), ("4,2", 64)])
def test_thread_pools_follow_the_cpu_request(monkeypatch, thread_limit, expected_count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setenv("OMP_NUM_THREADS", thread_limit)
    assert concurrency.get_cpu_count() == expected_count
    assert len(set(concurrency.parallel_map(lambda _: threading.get_ident(), range(200)))) <= expected_count
