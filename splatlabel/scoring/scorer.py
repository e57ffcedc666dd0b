"""`splatlabel.score`: selecting the frames, obtaining their predictions and pooling their metrics."""

import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.errors import InputError
from splatlabel.common.layers.filters import ScanFilter, ScanSelection, ScoreCondition, Split, validate_choice
from splatlabel.common.layers.index import DEFAULT_MIN_CONFIDENCE
from splatlabel.common.metrics.reference import DepthReference
from splatlabel.common.progress import log, track
from splatlabel.common.storage.store import Store
from splatlabel.dataset.arguments import convert_to_list, resolve_segment_ids, validate_min_confidence
from splatlabel.dataset.file_stems import index_frames_by_stem
from splatlabel.dataset.frame import CameraName, LabelTarget, get_series
from splatlabel.dataset.index_loader import iter_selected_scans
from splatlabel.dataset.scan import FrameInfo, LabelledScan
from splatlabel.scoring.alignment import Alignment
from splatlabel.scoring.frame_scoring import FrameImages, build_reference, score_frame
from splatlabel.scoring.prediction import (
    NormalAxes,
    Prediction,
    ScanFrame,
    convert_depth,
    convert_normals,
    parse_depth_unit,
)
from splatlabel.scoring.prediction_files import PredictionDirectory
from splatlabel.scoring.result import ResultBuilder, ScoreResult

Reference = Literal["labels", "laser"]
type Predictor = Callable[[ScanFrame], Any]

_TARGET_BY_REFERENCE: dict[Reference, LabelTarget] = {"labels": "splat", "laser": "laser"}
# The largest plausible ratio between predicted and reference depth. A given unit allows for a poor model.
_MAX_RATIO_WITH_DEFAULT_UNIT = 3
_MAX_RATIO_WITH_GIVEN_UNIT = 8
_ALLOW_MISSING_REMEDY = "--allow-missing (allow_missing=True) scores only the predicted frames"


class _SelectedScan(NamedTuple):
    scan: LabelledScan
    frames_by_stem: dict[str, FrameInfo]


class _LoadedFrame(NamedTuple):
    frame: ScanFrame
    reference: DepthReference
    file_prediction: Prediction | None
    origin: str
    """Names the prediction in errors."""


def score(
    uri: str | os.PathLike[str],
    predictions: str | os.PathLike[str] | Predictor,
    *,
    reference: Reference = "labels",
    camera: CameraName = "wide",
    align: Alignment = "none",
    depth_unit: str | float | None = None,
    normal_axes: NormalAxes = "away",
    allow_missing: bool = False,
    min_confidence: int = DEFAULT_MIN_CONFIDENCE,
    exclude_moving: bool = False,
    max_frames: int | None = None,
    split: Split = "all",
    val_share: float = 0.1,
    segments: Sequence[str] | Path | None = None,
    where: Sequence[str] | None = None,
    allow_flags: Sequence[str] | None = None,
) -> ScoreResult:
    """Score depth or normal predictions against the labels or the laser depth of a store.

    Args:
        uri: The `out` of a run: a directory or an `s3://` URI.
        predictions: A directory of 16-bit PNG or .npy files, or a callable. The callable receives each `ScanFrame` in
            the calling thread, and returns depth as an array or tensor, a `Prediction`, or None to omit the frame.
        align: Fit each frame's depth to the reference: by its median `scale`, by a least-squares `scale_shift`, or
            by a scale and shift of the inverse depth, for predictions that are `disparity`.
        depth_unit: `m`, `cm`, `mm` or a length in metres. By default integers are millimetres and floats are metres.
        normal_axes: `away` from or `towards` the camera with OpenCV's axes, or `opengl`: towards it with y up.
        allow_missing: Score only the predicted frames and pixels. Otherwise a missing frame is an error, and a missing
            pixel counts as a depth of 0 and a normal error of 180 degrees.
        max_frames: Score at most this many evenly spaced frames of each scan.

    The other arguments select scans and mask the labels as those of `LabelDataset` do.
    """
    target = _TARGET_BY_REFERENCE[validate_choice("reference", reference, get_args(Reference))]
    if reference == "laser" and (camera == "ultrawide" or exclude_moving):
        raise InputError(
            "the laser reference has neither ultrawide frames nor a motion mask",
            "omit --camera (camera) and --exclude-moving (exclude_moving), or score against the labels",
        )
    series = get_series(camera, target)
    validate_min_confidence(min_confidence)
    if max_frames is not None and max_frames < 1:
        raise InputError(f"max_frames={max_frames} is not positive", "give 1 or more")
    scorer = _Scorer(
        alignment=validate_choice("align", align, get_args(Alignment)),
        unit_m=None if depth_unit is None else parse_depth_unit(depth_unit),
        normal_axes=validate_choice("normal_axes", normal_axes, get_args(NormalAxes)),
        allow_missing=allow_missing,
        min_confidence=min_confidence,
        exclude_moving=exclude_moving,
    )
    scan_filter = ScanFilter(
        split=split,
        val_fraction=val_share,
        conditions=[ScoreCondition.parse(text) for text in convert_to_list(where)],
        allow_flags=convert_to_list(allow_flags),
        allow_flags_option="--allow-flag or allow_flags",
        require_motion_mask=exclude_moving,
    )
    scans = _select_scans(Store(os.fspath(uri)), scan_filter, resolve_segment_ids(segments), camera, target)
    source = (
        predictions
        if callable(predictions)
        else PredictionDirectory(os.fspath(predictions), series, is_single_scan=len(scans) == 1)
    )
    result = scorer.score_scans(scans, source, reference, max_frames)
    for warning in result.warnings:
        log.warning("warning: %s", warning)
    return result


def _select_scans(
    store: Store, scan_filter: ScanFilter, segments: list[str] | None, camera: CameraName, target: LabelTarget
) -> list[_SelectedScan]:
    indices = iter_selected_scans(store, ScanSelection(scan_filter), segments)
    scans = [LabelledScan(store, segment, scan_index) for segment, scan_index in indices]
    selected = [
        _SelectedScan(scan, index_frames_by_stem(frames))
        for scan in scans
        if (frames := scan.frames(camera, target=target))
    ]
    description = "laser depth" if target == "laser" else f"labels of the {camera} camera"
    if not selected:
        raise InputError(f"{store.uri}: no selected scan has {description}", "choose another reference or camera")
    if len(selected) < len(scans):
        log.warning("left out %d of %d scans, which have no %s", len(scans) - len(selected), len(scans), description)
    return selected


@dataclass(kw_only=True)
class _Scorer:
    alignment: Alignment
    unit_m: float | None
    normal_axes: NormalAxes
    allow_missing: bool
    min_confidence: int
    exclude_moving: bool
    _predicted_kinds: str = ""
    """What the first prediction had. Every other one must have the same."""

    def score_scans(
        self,
        scans: Sequence[_SelectedScan],
        source: PredictionDirectory | Predictor,
        reference: Reference,
        max_frames: int | None,
    ) -> ScoreResult:
        stems = {scan.segment: sample_evenly(list(frames), max_frames or len(frames)) for scan, frames in scans}
        file_keys = self._find_files(source, scans, stems) if isinstance(source, PredictionDirectory) else None
        builder = ResultBuilder()
        for selected in scans:
            segment = selected.scan.segment
            keys_by_stem = file_keys[segment] if file_keys else {stem: [] for stem in stems[segment]}
            loaded_frames = parallel_map(partial(self._load_frame, selected, source), keys_by_stem.items())
            frames = self._iter_predictions(track(loaded_frames, f"score {segment}", len(keys_by_stem)), source)
            self._score_frames(segment, frames, builder)
        expected_counts = {segment: len(scan_stems) for segment, scan_stems in stems.items()}
        result = builder.build_result(
            expected_counts, reference=reference, alignment=self.alignment, allow_missing=self.allow_missing
        )
        if not {"l1_mm", "normal_degrees"} & result.overall.keys():
            raise InputError(
                f"no pixel has both a prediction and a value in the {reference}", "check the predictions and the mask"
            )
        return result

    def _find_files(
        self, directory: PredictionDirectory, scans: Sequence[_SelectedScan], stems: Mapping[str, list[str]]
    ) -> dict[str, dict[str, list[str]]]:
        """Return the file keys by segment and stem, so that a missing frame is reported before any is scored."""
        file_keys = {}
        missing_frames = []
        for scan, frames_by_stem in scans:
            found_keys = directory.find_frame_keys(scan.segment, frames_by_stem)
            file_keys[scan.segment] = {stem: found_keys[stem] for stem in stems[scan.segment] if stem in found_keys}
            missing_frames += [f"{scan.segment}/{stem}" for stem in stems[scan.segment] if stem not in found_keys]
        if not any(file_keys.values()):
            raise InputError(
                f"{directory.store.uri}: it has no prediction of any frame",
                f"name the files like {missing_frames[0]}.png or .npy, or as `splatlabel export` does",
            )
        if missing_frames and not self.allow_missing:
            raise InputError(
                f"{directory.store.uri}: {len(missing_frames)} of {sum(map(len, stems.values()))} frames have no "
                f"prediction, such as {missing_frames[0]}",
                f"add them or select fewer scans; {_ALLOW_MISSING_REMEDY}",
            )
        return file_keys

    def _load_frame(
        self, selected: _SelectedScan, source: PredictionDirectory | Predictor, entry: tuple[str, list[str]]
    ) -> _LoadedFrame:
        stem, keys = entry
        scan = selected.scan
        labels = scan.read(selected.frames_by_stem[stem])
        frame = ScanFrame(**vars(labels), segment=scan.segment, name=stem, world_up=np.array(scan.world_up))
        reference = build_reference(frame, self.min_confidence, exclude_moving=self.exclude_moving)
        if isinstance(source, PredictionDirectory):
            return _LoadedFrame(frame, reference, source.read_prediction(keys), source.store.get_url(keys[0]))
        return _LoadedFrame(frame, reference, None, f"the prediction of {scan.segment}/{stem}")

    def _iter_predictions(
        self, loaded_frames: Iterator[_LoadedFrame], source: PredictionDirectory | Predictor
    ) -> Iterator[FrameImages]:
        for loaded in loaded_frames:
            output = loaded.file_prediction if isinstance(source, PredictionDirectory) else source(loaded.frame)
            prediction = output if isinstance(output, Prediction) else Prediction(depth=output)
            if prediction.depth is not None or prediction.normals is not None:
                yield self._convert_prediction(prediction, loaded)
            elif not self.allow_missing:
                detail = "" if loaded.frame.lidar else ", and that frame has no LiDAR"
                raise InputError(
                    f"{loaded.origin} is None{detail}", f"return its depth or normals; {_ALLOW_MISSING_REMEDY}"
                )

    def _convert_prediction(self, prediction: Prediction, loaded: _LoadedFrame) -> FrameImages:
        """Return a copy of `prediction`, whose buffers the predictor may then reuse."""
        kinds = " and ".join(kind for kind, image in vars(prediction).items() if image is not None)
        self._predicted_kinds = self._predicted_kinds or kinds
        if kinds != self._predicted_kinds:
            raise InputError(
                f"{loaded.origin}: this frame has {kinds}, but earlier frames have {self._predicted_kinds}",
                "give every frame the same kinds of prediction",
            )
        pinhole = loaded.reference.pinhole
        depth_m = None
        normals = None
        if prediction.depth is not None:
            depth_m = convert_depth(prediction.depth, pinhole.size, self.unit_m, loaded.origin)
        if prediction.normals is not None:
            normals = convert_normals(prediction.normals, pinhole, self.normal_axes, loaded.origin)
        return FrameImages(frame=loaded.frame, reference=loaded.reference, depth_m=depth_m, normals=normals)

    def _score_frames(self, segment: str, frames: Iterator[FrameImages], builder: ResultBuilder) -> None:
        ratios = []
        compute_scores = partial(score_frame, alignment=self.alignment, allow_missing=self.allow_missing)
        for scores in parallel_map(compute_scores, frames):
            builder.add_frame(scores)
            if scores.depth_ratio:
                ratios.append(scores.depth_ratio)
        if ratios and self.alignment == "none":
            self._validate_scale(segment, statistics.median(ratios))

    def _validate_scale(self, segment: str, ratio: float) -> None:
        if max(ratio, 1 / ratio) > (_MAX_RATIO_WITH_GIVEN_UNIT if self.unit_m else _MAX_RATIO_WITH_DEFAULT_UNIT):
            raise InputError(
                f"{segment}: the predicted depth is {ratio:.3g} times the reference, which suggests a wrong unit",
                "set --depth-unit (depth_unit), or --align (align) if the depth is not metric",
            )
