"""In-place edits of sources, and a mock cluster that records what `submit` creates."""

import os
from types import SimpleNamespace

import cv2
import numpy as np


def overwrite_preserving_metadata(path, content):
    """Replace the bytes of `path` without changing its size, modification time or inode."""
    status = path.stat()
    assert len(content) == status.st_size
    assert content != path.read_bytes()
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def flip_middle_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    overwrite_preserving_metadata(path, bytes(content))


def shift_poses(directory, offset_m=0.5):
    """Translate every pose of a plain export along x, which changes its segment id."""
    header, *rows = (line.split(",") for line in (directory / "poses.csv").read_text().splitlines())
    x_index = header.index("x")
    for row in rows:
        row[x_index] = str(float(row[x_index]) + offset_m)
    (directory / "poses.csv").write_text("".join(",".join(row) + "\n" for row in (header, *rows)))


def rescale_depth(directory, factor=1.01):
    for path in (directory / "depth").iterdir():
        if path.suffix == ".npy":
            np.save(path, np.load(path) * np.float32(factor))
        else:
            cv2.imwrite(str(path), (cv2.imread(str(path), cv2.IMREAD_UNCHANGED) * factor).astype(np.uint16))


def install_mock_cluster(monkeypatch):
    """Make `submit` use a cluster without Workflows. Return the list to which it appends each submitted segment."""
    from hera.workflows import models as m

    from splatlabel.workflows.plan import get_workflow_segments
    from splatlabel.workflows.template import TEMPLATE

    template = TEMPLATE.build()
    containers = {item.name: item.container for item in template.spec.templates}
    containers["select"].volume_mounts.append(m.VolumeMount(name="shared-0", mount_path="/"))
    submitted_segments = []

    def create_workflow(workflow):
        model = workflow.build()
        submitted_segments.extend(get_workflow_segments(model))
        return model

    cluster = SimpleNamespace(
        name="test",
        namespace="test",
        get_template=lambda _: template,
        list_workflows=lambda _: [],
        create_workflow=create_workflow,
    )
    monkeypatch.setattr("splatlabel.workflows.submit.connect_to_cluster", lambda **_: cluster)
    return submitted_segments
