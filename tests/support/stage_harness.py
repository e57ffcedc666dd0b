"""Run single stages on in-memory inputs, without Rerun or Open3D."""

import importlib

import numpy as np

from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.image import codecs
from splatlabel.common.image.resize import resize_colour
from splatlabel.common.pipeline.job import Job
from splatlabel.common.pipeline.records import Manifest
from splatlabel.common.scan.frames import Frame, save_frames
from splatlabel.common.scan.image_table import ImageTableReader, write_image_table
from splatlabel.common.scan.source import Source
from splatlabel.common.scan.views import VIEW_IMAGE_COLUMNS
from splatlabel.common.storage.store import Store
from splatlabel.config.settings import resolve_settings

PINHOLE = Pinhole(150.0, 150.0, 83.5, 62.5, 168, 126)


def create_camera_at(x=0.0, y=0.0, z=0.0, pinhole=PINHOLE):
    pose = np.eye(4)
    pose[:3, 3] = x, y, z
    return Camera(pinhole, pose)


def compute_plane_depth_m(camera, normal, offset_m):
    """Return the depth image of the world plane `normal . x = offset_m`."""
    directions = camera.pinhole.compute_rays() @ camera.world_from_camera[:3, :3].T
    return ((offset_m - camera.position @ normal) / (directions @ normal)).astype(np.float32)


def compute_angles_degrees(a, b):
    return np.degrees(np.arctan2(np.linalg.norm(np.cross(a, b), axis=-1), (a * b).sum(-1)))


class StageHarness:
    def __init__(self, root, device="cpu", preset="offline"):
        self.root = root
        self.device = device
        self.preset = preset
        self.manifests = {}

    def create_job(self, stage, **settings):
        return Job(
            settings=resolve_settings(self.preset, {stage: settings})[stage],
            stage=stage,
            source=Source(kind="corpus", uri="unused", segment="bench"),
            preset=self.preset,
            device=self.device,
            fingerprint="",
            upstream=dict(self.manifests),
            store=Store(str(self.root / "store")),
            scratch_directory=self.root / "scratch",
        )

    def run(self, stage, stub=None, **settings):
        """Run `stage`, or the function `stub` instead of it, and return its result as JSON."""
        job = self.create_job(stage, **settings)
        result = (stub or importlib.import_module(f"splatlabel.stages.{stage}.stage").run)(job)
        facts = result if isinstance(result, dict) else result.to_facts()
        job.upload_outputs()
        self.manifests[stage] = Manifest.model_construct(files=job.uploaded_files, facts=facts)
        return facts

    def get_file_path(self, stage, name):
        return self.root / "store" / self.manifests[stage].files[name].key

    def read_images(self, stage, name, decode):
        table = ImageTableReader(self.get_file_path(stage, "wide.parquet"))
        return [decode(table.read(frame.time_ns, name)) for frame in self.frames]

    def stub_select_stage(self, views, world_up=(0, -1, 0), held_out=()):
        """Store the output of `select` for `views`, each a (camera, rgb, lidar) tuple."""
        self.frames = [
            Frame(stream="wide", time_ns=(i + 1) * 10**8, camera=view[0], held_out=i in held_out)
            for i, view in enumerate(views)
        ]

        def write_outputs(job):
            save_frames(job.create_output_path("frames.parquet"), self.frames)
            rows = (
                {"rgb": codecs.encode_jpeg(resize_colour(rgb, camera.pinhole.size)), **lidar.encode_images()}
                for camera, rgb, lidar in views
            )
            self._write_wide_table(job, VIEW_IMAGE_COLUMNS, rows)
            return {"world_up": list(world_up)}

        self.run("select", write_outputs)

    def stub_stage_images(self, stage, name, blobs):
        self.run(stage, lambda job: self._write_wide_table(job, [name], ({name: blob} for blob in blobs)) or {})

    def stub_fuse_stage(self, depths_m, normals_world, voxel_m):
        """Store the output of `fuse`, with the unprojected `depths_m` as the mesh's vertices."""

        def write_outputs(job):
            self._write_wide_table(job, ["depth"], ({"depth": codecs.encode_depth(depth_m)} for depth_m in depths_m))
            views = zip(self.frames, depths_m, normals_world, strict=True)
            rows = np.concatenate(
                [
                    np.dstack([frame.camera.unproject_depth(depth_m), normals])[depth_m > 0]
                    for frame, depth_m, normals in views
                ]
            ).astype("f4")
            points, normals = np.hsplit(rows, 2)
            grey = np.full((len(rows), 3), 128, np.uint8)
            triangles = np.zeros((0, 3), np.uint32)
            mesh = Mesh(
                vertices_m=points,
                normals=normals,
                colours=grey,
                triangles=triangles,
                flat=np.zeros(len(rows), bool),
            )
            save_frames(job.create_output_path("frames.parquet"), self.frames)
            mesh.save(job.create_output_path("mesh.safetensors"))
            return {"voxel_m": voxel_m, "distance_m": float(np.median(depths_m))}

        self.run("fuse", write_outputs)

    def _write_wide_table(self, job, names, rows):
        write_image_table(
            job.create_output_path("wide.parquet"),
            names,
            zip((frame.time_ns for frame in self.frames), rows, strict=True),
        )
