"""Layer files are written in Rerun's strict mode, without changing the caller's mode."""

import os
import subprocess
import sys

import numpy as np
import pytest
import rerun as rr

from splatlabel.common.rrd import writer
from splatlabel.common.rrd.reader import LayerFile

MALFORMED_POSITIONS = [1.0, 2.0, 3.0, 4.0]  # not a whole number of 3D points


@pytest.fixture(params=[False, True])
def caller_strict_mode(request):
    original_mode = rr.strict_mode()
    rr.set_strict_mode(request.param)
    yield request.param
    rr.set_strict_mode(original_mode)


def test_importing_writer_does_not_enable_strict_mode():
    code = "import rerun, splatlabel, splatlabel.common.rrd.writer; print(rerun.strict_mode())"
    environment = {**os.environ, "RERUN_STRICT": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "False\n"


def test_writing_layer_preserves_caller_strict_mode(caller_strict_mode, tmp_path):
    chunks = writer.make_image_chunks("/image", "png", [(1, b"first"), (2, b"second")])
    assert writer.write_layer(tmp_path / "layer.rrd", "7", chunks) == 1
    assert LayerFile(tmp_path / "layer.rrd").read_blobs("/image", "EncodedImage:blob")[1] == b"second"
    assert rr.strict_mode() == caller_strict_mode


def test_malformed_component_raises_in_any_chunk_of_layer(caller_strict_mode, tmp_path):
    def generate_chunks():
        yield writer.make_world_axes_chunk(np.array([0, 0, 1.0]))
        yield writer.make_static_chunk("/points", rr.Points3D(MALFORMED_POSITIONS, radii=0.1))

    with pytest.raises(ValueError, match="3"):
        writer.write_layer(tmp_path / "layer.rrd", "7", generate_chunks())
    assert rr.strict_mode() == caller_strict_mode


def test_malformed_component_raises_under_enable_strict_mode(caller_strict_mode):
    with pytest.raises(ValueError, match="3"), writer.enable_strict_mode():
        rr.Points3D(MALFORMED_POSITIONS)
    assert rr.strict_mode() == caller_strict_mode
