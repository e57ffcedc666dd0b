"""Filtering labelled scans by split, scores and flags, for the dataset, the export and `report --list`."""

import difflib
import hashlib
import math
import operator
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.artifacts import ScoreTable

if TYPE_CHECKING:  # it imports fsspec, which `--help` must not load
    from splatlabel.common.pipeline.supersessions import Supersession

Split = Literal["train", "val", "all"]

NOTICES = ("ultrawide_has_no_lens_model",)
"""Informational flags, which do not affect the quality of the labels that the scan has."""
FLAGS = (
    "pose_jump",
    "poor_fit",
    "scale_mismatch",
    "colour_mismatch",
    "reflective",
    "depth_unchecked",
    "normals_unchecked",
    "geometry_unchecked",
    *NOTICES,
)
MOVING_FRACTION_SCORE = "quality.moving_fraction"

_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_CONDITION_PATTERN = re.compile(r"\s*(?P<score>[\w.]+)\s*(?P<comparison><=|>=|<|>)\s*(?P<limit>\S+)\s*")
_OFFICIAL_SPLITS: dict[str | None, Split] = {"Training": "train", "Validation": "val"}
_MISSING_VISIT_IDS = (None, "", "NA", "nan")
_EXPORT_ID_PATTERN = re.compile(r".*-(?P<pose_hash>[0-9a-f]{8})")
_MAX_LISTED_SEGMENTS = 5


def get_blocking_flags(flags: Iterable[str], allowed: Collection[str] = ()) -> list[str]:
    """Return the `flags` that exclude a scan. `all` in `allowed` allows every flag."""
    return [] if "all" in allowed else [flag for flag in flags if flag not in NOTICES and flag not in allowed]


def get_score_columns(table: ScoreTable) -> dict[str, Any]:
    """Return one reference's scores by `<candidate>_<score>`, the names of the catalog's segment table."""
    scores = {
        f"{candidate}_{metric}": value for candidate, row in table.candidates.items() for metric, value in row.items()
    }
    return {"frames": table.frames, **scores}


def flatten_scores(tables: Mapping[str, ScoreTable], moving_fraction: float | None = None) -> dict[str, float]:
    """Return a scan's finite scores by names such as `laser.splat_l1_mm`."""
    scores = {
        f"{reference}.{column}": value
        for reference, table in tables.items()
        for column, value in get_score_columns(table).items()
    }
    scores[MOVING_FRACTION_SCORE] = moving_fraction
    return {name: value for name, value in scores.items() if value is not None and math.isfinite(value)}


def validate_choice[T](parameter: str, value: T, options: Collection[T]) -> T:
    if value not in options:
        raise InputError(f"{parameter}={value!r} is not supported", f"give one of {', '.join(map(repr, options))}")
    return value


@dataclass(frozen=True)
class ScoreCondition:
    """A bound on one score, such as `held_out_lidar.splat_median_mm < 10`. A scan without that score fails it."""

    score: str
    comparison: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _CONDITION_PATTERN.fullmatch(text)
        with suppress(ValueError):
            if match and math.isfinite(limit := float(match["limit"])):
                return cls(match["score"], match["comparison"], limit)
        raise InputError(f"{text!r} is not a condition", "write one such as 'held_out_lidar.splat_median_mm < 10'")

    def __str__(self) -> str:
        return f"{self.score} {self.comparison} {self.limit:g}"

    def is_satisfied(self, scores: Mapping[str, float]) -> bool:
        return self.score in scores and bool(_OPERATORS[self.comparison](scores[self.score], self.limit))

    def validate_score_name(self, score_names: Collection[str]) -> None:
        """Reject a misspelt score, which would otherwise exclude every scan."""
        if self.score not in score_names:
            suggestions = difflib.get_close_matches(self.score, sorted(score_names), n=3, cutoff=0)
            raise InputError(f"no scan has the score `{self.score}`", f"the nearest names are {', '.join(suggestions)}")


class ExclusionReason(Enum):
    NOT_LABELLED = auto()
    INDEX_MISSING = auto()
    SKIPPED = auto()
    SUPERSEDED = auto()
    INVALID_SEGMENT_ID = auto()
    OTHER_SPLIT = auto()
    SCORE_MISSING = auto()
    SCORE_OUT_OF_BOUNDS = auto()
    FLAGGED = auto()
    MOTION_MASK_MISSING = auto()
    TARGET_MISSING = auto()
    FRAMES_FILTERED = auto()


_REQUESTED_REASONS = (ExclusionReason.OTHER_SPLIT, ExclusionReason.SCORE_MISSING, ExclusionReason.SCORE_OUT_OF_BOUNDS)


@dataclass(frozen=True)
class Exclusion:
    """Why a scan is not used."""

    reason: ExclusionReason
    description: str
    """Completes "<segment> is ..."."""

    @property
    def is_requested(self) -> bool:
        """Whether it follows from a filter that the user gave, and so needs no warning."""
        return self.reason in _REQUESTED_REASONS


MOTION_MASK_MISSING = Exclusion(
    ExclusionReason.MOTION_MASK_MISSING,
    "without a motion mask (labelled by an earlier version; `splatlabel run` adds one)",
)


@dataclass(frozen=True, kw_only=True)
class ScanAttributes:
    """What a `ScanFilter` tests."""

    flags: Sequence[str]
    scores: Mapping[str, float]
    has_motion_mask: bool = False
    official_split: str | None = None
    visit_id: str | None = None
    supersession: "Supersession | None" = None
    original_segment: str | None = None
    """For a corrected export, the version whose split it inherits."""


def get_split(segment: str, scan: ScanAttributes, val_fraction: float) -> Split:
    """Return the official split, or else one chosen by a hash, so that adding scans moves none to the other split.

    The hash is of the visit, because its scans show one home. Without a visit it is of the segment id, or for an
    export only of the id's pose hash, which a renamed copy shares. A corrected export uses its original's id.
    """
    if scan.official_split in _OFFICIAL_SPLITS:
        return _OFFICIAL_SPLITS[scan.official_split]
    if scan.visit_id not in _MISSING_VISIT_IDS:
        group = f"visit {scan.visit_id}"
    else:
        segment = scan.original_segment or segment
        group = match["pose_hash"] if (match := _EXPORT_ID_PATTERN.fullmatch(segment)) else segment
    hash_uint32 = int.from_bytes(hashlib.sha256(group.encode()).digest()[:4])
    return "val" if hash_uint32 < val_fraction * 2**32 else "train"


@dataclass(frozen=True, kw_only=True)
class ScanFilter:
    split: Split = "all"
    val_fraction: float = 0.1
    """The fraction of the visits or scans without an official split that goes to `val`."""
    conditions: Sequence[ScoreCondition] = ()
    allow_flags: Collection[str] = ()
    """`all` allows every flag."""
    allow_flags_option: str = "--allow-flag"
    """The user's name for `allow_flags`, for messages."""
    require_motion_mask: bool = False

    def __post_init__(self) -> None:
        validate_choice("split", self.split, get_args(Split))
        if not 0 <= self.val_fraction <= 1:
            raise InputError(f"val_share={self.val_fraction} is out of range", "give a fraction from 0 to 1")
        if unknown_flags := sorted(set(self.allow_flags) - {"all", *FLAGS}):
            raise InputError(f"there is no flag `{unknown_flags[0]}`", f"allow `all`, or any of {', '.join(FLAGS)}")

    def get_exclusion(self, segment: str, scan: ScanAttributes) -> Exclusion | None:
        """Return why `scan` fails, or None. The user's filters come first, since their exclusions need no warning."""
        split = get_split(segment, scan, self.val_fraction)
        if self.split not in ("all", split):
            return Exclusion(ExclusionReason.OTHER_SPLIT, f"in the split `{split}`")
        if scan.supersession:
            return Exclusion(ExclusionReason.SUPERSEDED, scan.supersession.description)
        for condition in self.conditions:
            if condition.score not in scan.scores:
                return Exclusion(ExclusionReason.SCORE_MISSING, f"without {condition.score}")
            if not condition.is_satisfied(scan.scores):
                return Exclusion(ExclusionReason.SCORE_OUT_OF_BOUNDS, f"excluded by {condition}")
        if flags := get_blocking_flags(scan.flags, self.allow_flags):
            return Exclusion(ExclusionReason.FLAGGED, f"flagged {' and '.join(flags)} (see {self.allow_flags_option})")
        if self.require_motion_mask and not scan.has_motion_mask:
            return MOTION_MASK_MISSING
        return None


class ScanSelection:
    """The result of a `ScanFilter`, accumulated one scan at a time so that a large store can be streamed."""

    def __init__(self, scan_filter: ScanFilter) -> None:
        self.segments: list[str] = []
        """The scans that passed."""
        self.splits: dict[str, Split] = {}
        """The split of each scan that passed."""
        self.exclusions: dict[str, Exclusion] = {}
        """The other scans, by segment id."""
        self._filter = scan_filter
        self._score_names: set[str] = set()

    @property
    def scan_count(self) -> int:
        return len(self.segments) + len(self.exclusions)

    def add_scan(self, segment: str, scan: ScanAttributes) -> bool:
        """Apply the filter to `scan`, and return whether it passed."""
        self._score_names.update(scan.scores)
        if exclusion := self._filter.get_exclusion(segment, scan):
            self.exclusions[segment] = exclusion
        else:
            self.segments.append(segment)
            self.splits[segment] = get_split(segment, scan, self._filter.val_fraction)
        return exclusion is None

    def validate_score_names(self) -> None:
        """Reject a condition on a score that none of the added scans has."""
        if self._score_names:
            for condition in self._filter.conditions:
                condition.validate_score_name(self._score_names)

    def format_counts(self) -> str:
        """Return how many scans passed, and how many each exclusion applies to."""
        counts = Counter(exclusion.description for exclusion in self.exclusions.values())
        excluded = ", ".join(f"{count} {description}" for description, count in counts.most_common())
        passed = f"{len(self.segments)} of {self.scan_count} scans pass"
        return f"{passed}; left out: {excluded}" if excluded else passed


def format_exclusions(exclusions: Mapping[str, Exclusion]) -> str:
    """Return one clause per distinct exclusion, which names its first few segments."""
    groups: dict[Exclusion, list[str]] = {}
    for segment, exclusion in exclusions.items():
        groups.setdefault(exclusion, []).append(segment)
    return "; ".join(_format_group(segments, exclusion) for exclusion, segments in groups.items()) or "none was named"


def _format_group(segments: list[str], exclusion: Exclusion) -> str:
    subject = ", ".join(segments[:_MAX_LISTED_SEGMENTS])
    if len(segments) > _MAX_LISTED_SEGMENTS:
        subject += f" and {len(segments) - _MAX_LISTED_SEGMENTS} more"
    return f"{subject} {'is' if len(segments) == 1 else 'are'} {exclusion.description}"
