"""Write store_v1.tar.xz, which tests/test_stored_data.py opens. It is never regenerated for a later commit.

Run it from the root of a checkout of commit f7682cd, with that commit's environment: python - < THIS_FILE
The stored URIs start with /data, which must be writable and empty, so that they name no particular machine.
"""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import splatlabel
from splatlabel.common.views import Lidar
from splatlabel.simulate import Simulation
from splatlabel.simulate.scan import simulate
from tests import exports

ROOT = Path("/data")
SETTINGS = {
    "select.min_frames": 2,
    "select.window_s": 0.5,
    "select.label_size": 112,
    "select.hold_out_every_s": 0,
    "depth.batch_size": 3,
    "fit.steps": 10,
    "fit.image_size": 64,
    "fuse.voxel_m": 0.15,
}


def remove_owner(member):
    member.uname = member.gname = ""
    return member


simulate(str(ROOT / "corpus"), Simulation(seed=1, seconds=1, fps=3, size=128, ultrawide=False, laser=False))
splatlabel.run(
    ROOT / "corpus",
    out=ROOT / "store",
    preset="offline",
)  # skipped as too short
scene = exports.scene(count=3, period_s=0.5, size=128)
lidars = [Lidar(lidar.depth_m[2::4, 2::4].copy(), lidar.confidence[2::4, 2::4].copy()) for lidar in scene.lidars]
exports.write_plain(ROOT / "kitchen", replace(scene, lidars=lidars))
splatlabel.run(ROOT / "kitchen", out=ROOT / "store", preset="offline", settings=SETTINGS)
samples = splatlabel.LabelDataset(ROOT / "store", allow_flags=["all"])
checksums = [{key: float(sample[key].double().sum()) for key in ("depth_m", "normals", "mask")} for sample in samples]
(ROOT / "expected.json").write_text(json.dumps(checksums))
with tarfile.open("store_v1.tar.xz", "w:xz") as archive:
    archive.add(ROOT, ".", filter=remove_owner)
