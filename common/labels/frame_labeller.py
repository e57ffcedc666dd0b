"""Turn a rendering of the splat into a frame's finished labels.

Everything is first warped from the ideal camera onto the photograph, so that no resampling follows edge refinement.
"""

from bisect import bisect
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import apply_mask
from splatlabel.common.image.resize import resize_depth, resize_nearest
from splatlabel.common.labels.composition import FrameLabels, FrameMeasurements, compose_labels, mask_unmeasured_motion
from splatlabel.common.labels.transferred_motion import mark_measured_motion
from splatlabel.common.models.prompt import mask_invalid_fill
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.job import Job
from splatlabel.common.pipeline.label_format import DEFAULT_LABEL_FORMAT, LabelFormat
from splatlabel.common.scan.calibrated_views import CalibratedViews
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.guided_upsampling import upsample_depth
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.scan.pixel_classes import PixelClassReader
from splatlabel.common.scan.views import Views
from splatlabel.common.splat.label_renderer import RenderedLabels
from splatlabel.common.stereo.estimator import StereoEstimator


class FrameLabeller:
    """It is thread-safe. Every `frame` has its refined camera, and every `splat` was rendered from that."""

    def __init__(self, job: Job[Any], label_format: LabelFormat = DEFAULT_LABEL_FORMAT) -> None:
        self.raw_views = Views(job, label_format=label_format)
        self.views = CalibratedViews.from_fuse_result(job, label_format)
        self.classes = PixelClassReader(job)
        self._stereo = StereoEstimator(self.views)
        name = artifacts.get_image_table_name("wide")
        self._depth_table = ImageTableReader(job.fetch_input("depth", name))
        has_normals = "normals" in job.upstream and job.has_input("normals", name)
        self._normals_table = ImageTableReader(job.fetch_input("normals", name)) if has_normals else None

    def label_frame(self, frame: Frame, splat: RenderedLabels, lidar: Lidar | None = None) -> FrameLabels:
        """Return the labels of any `frame`. `lidar` is the result of `read_raw_lidar`, if the caller has it."""
        if lidar := lidar or self.read_raw_lidar(frame):
            rgb = self.raw_views.read_rgb(frame)
            # The `depth` stage processes only the chosen frames.
            depth_m = self.read_raw_depth_m(frame) if frame.chosen else self._upsample_lidar(frame, lidar, rgb)
            return self.label_raw_images(frame, splat, lidar, depth_m, rgb)
        splat = self._warp_labels(frame, splat)
        if frame.stream == "ultrawide":
            splat = splat.mask_colour_outliers(self.raw_views.read_rgb(frame))
        return mask_unmeasured_motion(splat, self._read_classes(frame)).mask_border(self.views.get_border(frame))

    def label_raw_images(
        self, frame: Frame, splat: RenderedLabels, lidar: Lidar, depth_m: Float32Array, rgb: UInt8Array | None
    ) -> FrameLabels:
        """Return the same for a wide `frame` with the given uncalibrated `lidar`, per-frame `depth_m` and `rgb`."""
        splat = self._warp_labels(frame, splat)
        depth_m = self.views.correct_depth_in_photograph(frame, depth_m)
        classes = self._read_classes(frame)
        if classes is not None and not frame.chosen:
            classes = mark_measured_motion(classes, self._iter_adjacent_classes(frame), splat.depth_m, depth_m, lidar)
        measurements = FrameMeasurements(
            pinhole=frame.camera.pinhole,
            lidar=Lidar(self.views.correct_depth_in_photograph(frame, lidar.depth_m), lidar.confidence),
            depth_m=depth_m,
            rgb=rgb,
            classes=classes,
            normals=self._read_normals(frame),
            refine_by_stereo=partial(self._stereo.refine_depth, frame, warp=self.views.get_photograph_warp(frame)),
        )
        return compose_labels(splat, measurements).mask_border(self.views.get_border(frame))

    def read_raw_lidar(self, frame: Frame) -> Lidar | None:
        return self.raw_views.read_lidar(frame) if self.raw_views.has_lidar(frame) else None

    def read_raw_depth_m(self, frame: Frame) -> Float32Array:
        """Return the output of the `depth` stage for a selected wide `frame`, at the labels' size."""
        depth_m = codecs.decode_depth(self._depth_table.read(frame.time_ns, "depth"))
        return resize_depth(depth_m, frame.camera.pinhole.size)

    def _upsample_lidar(self, frame: Frame, lidar: Lidar, rgb: UInt8Array) -> Float32Array:
        return self.views.get_border(frame).zero_border(mask_invalid_fill(upsample_depth(rgb, lidar), lidar))

    def _iter_adjacent_classes(self, frame: Frame) -> Iterator[UInt8Array]:
        """Yield the classes of the chosen frames before and after the wide `frame`, unless they are all static."""
        chosen_frames = self.views.get_chosen_frames("wide")
        next_index = bisect(chosen_frames, frame.time_ns, key=lambda chosen: chosen.time_ns)
        for adjacent in chosen_frames[max(next_index - 1, 0) : next_index + 1]:
            if (classes := self.classes.read(adjacent, frame.camera.pinhole.size)) is not None:
                yield classes

    def _read_classes(self, frame: Frame) -> UInt8Array | None:
        classes = self.classes.read(frame, frame.camera.pinhole.size)
        return None if classes is None else self.views.warp_image_to_photograph(frame, classes)

    def _read_normals(self, frame: Frame) -> Float32Array | None:
        if self._normals_table is None or frame.time_ns not in self._normals_table:
            return None
        codes = codecs.decode_rgb(self._normals_table.read(frame.time_ns, "normals"))
        return codecs.dequantise_normals(resize_nearest(codes, frame.camera.pinhole.size))

    def _warp_labels(self, frame: Frame, labels: RenderedLabels) -> RenderedLabels:
        depth_m = self.views.warp_depth_to_photograph(frame, labels.depth_m)
        if depth_m is labels.depth_m:
            return labels
        confidence = self.views.warp_image_to_photograph(frame, labels.confidence)
        has_label = np.asarray((depth_m > 0) & (confidence > 0))
        return RenderedLabels(
            apply_mask(depth_m, has_label),
            apply_mask(self.views.warp_image_to_photograph(frame, labels.normals), has_label),
            apply_mask(confidence, has_label),
            self.views.warp_image_to_photograph(frame, labels.rgb),
        )
