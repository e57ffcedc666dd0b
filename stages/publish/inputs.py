"""The upstream results that the layers and the index are made from."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow.parquet as pq

from splatlabel.common.layers.registry import CAMERA_SERIES, LayerSpec, Series, list_layers
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import DepthResult, NormalsResult, StageResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.pipeline.label_format import LabelFormat
from splatlabel.common.scan.frames import Frame, load_frames
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.views import Views
from splatlabel.stages.publish import PublishSettings


class PublishInputs:
    def __init__(self, job: Job[PublishSettings]) -> None:
        self.job = job
        self.views = Views(job)
        self._tables: dict[tuple[str, Series], ImageTableReader] = {}
        self._label_format = LabelFormat.from_render_settings(job.upstream["render"].settings)
        refined_views = Views(job, load_frames(job.fetch_input("fuse", artifacts.FRAMES)), self._label_format)
        self.frames: dict[Series, list[Frame]] = {}
        """The published frames, with refined poses, of each series that the scan has."""
        for camera in CAMERA_SERIES:
            if self.has_table("render", camera):
                labels = self.open_table("render", camera)
                self.frames[camera] = [
                    frame for frame in refined_views.frames if frame.stream == camera and frame.time_ns in labels
                ]
        if self.has_table("evaluate", "laser"):
            self.frames["laser"] = load_frames(job.fetch_input("evaluate", artifacts.LASER_FRAMES))

    @property
    def flags(self) -> list[str]:
        results = (manifest.parse_result(StageResult) for manifest in self.job.upstream.values())
        return list(dict.fromkeys(flag for result in results for flag in result.flags))

    def list_available_layers(self) -> list[LayerSpec]:
        """Return the layers for which this run has the inputs."""
        model_results = self.job.get_result(DepthResult), self.job.get_result(NormalsResult)
        models = {(result.stage, result.method) for result in model_results}
        return [
            layer
            for layer in list_layers(result.layer for result in model_results if result.layer)
            if (layer.model is None or (layer.model_stage, layer.model) in models) and self._has_required_table(layer)
        ]

    def _has_required_table(self, layer: LayerSpec) -> bool:
        if layer.required_table is None:
            return True
        if not self.has_table(*layer.required_table):
            return False
        return layer.required_column is None or self.open_table(*layer.required_table).has_column(layer.required_column)

    def has_table(self, stage: str, series: Series) -> bool:
        return self.job.has_input(stage, artifacts.get_image_table_name(series))

    def open_table(self, stage: str, series: Series) -> ImageTableReader:
        if (stage, series) not in self._tables:
            is_label_input = (stage, series) == ("select", "wide")
            name = self._label_format.table_name if is_label_input else artifacts.get_image_table_name(series)
            self._tables[stage, series] = ImageTableReader(self.job.fetch_input(stage, name))
        return self._tables[stage, series]

    def iter_images(
        self, series: Series, source: tuple[str, str], frames: Sequence[Frame] | None = None
    ) -> Iterator[tuple[int, bytes]]:
        """Yield `time_ns` and the encoded image of each frame that has one in `source`, a stage and a column.

        `frames` defaults to the published frames of `series`.
        """
        stage, column = source
        if not self.has_table(stage, series):
            return
        table = self.open_table(stage, series)
        for frame in self.frames.get(series, []) if frames is None else frames:
            if blob := table.get(frame.time_ns, column):
                yield frame.time_ns, blob

    def read_rows(self, stage: str, name: str) -> list[dict[str, Any]]:
        """Return the rows of an upstream Parquet file."""
        return list(pq.ParquetFile(self.job.fetch_input(stage, name)).read().to_pylist())
