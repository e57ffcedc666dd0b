"""Every key of a store. They are part of format version 1, so none may change without a migration."""

from collections.abc import Iterable

LAYERS = "layers"
SPLATS = "splats"
SEGMENTS = "segments"
SUBMISSIONS = "submissions"
SUPERSEDED = "superseded"
REPORT = "report"
WORK = "work"
TOP_LEVEL_DIRECTORIES = frozenset({LAYERS, SPLATS, SEGMENTS, SUBMISSIONS, SUPERSEDED, REPORT, WORK})


def get_layer_directory(layer: str) -> str:
    return f"{LAYERS}/{layer}"


def get_layer_key(layer: str, segment: str) -> str:
    return f"{get_layer_directory(layer)}/{segment}.rrd"


def get_splat_key(segment: str, extension: str) -> str:
    """Return the key of the published splat; `extension` is `ply` or `safetensors`."""
    return f"{SPLATS}/{segment}.{extension}"


def get_segment_directory(segment: str) -> str:
    return f"{SEGMENTS}/{segment}"


def get_record_key(segment: str, name: str) -> str:
    return f"{get_segment_directory(segment)}/{name}.json"


def get_index_key(segment: str) -> str:
    return f"{get_segment_directory(segment)}/index.parquet"


def get_preview_key(segment: str) -> str:
    return f"{get_segment_directory(segment)}/preview.jpg"


def get_published_keys(segment: str, layers: Iterable[str]) -> list[str]:
    """Return the keys that `publish` writes, given the names of its `layers`."""
    return [
        *(get_layer_key(layer, segment) for layer in layers),
        get_splat_key(segment, "ply"),
        get_splat_key(segment, "safetensors"),
        get_preview_key(segment),
        get_index_key(segment),
    ]


def get_signatures_key(segment: str) -> str:
    """Return the key of the record that identifies the segment's published files as splatlabel's."""
    return f"{get_segment_directory(segment)}/.splatlabel-signatures"


def get_submission_key(submission_id: str) -> str:
    return f"{SUBMISSIONS}/{submission_id}.json"


def get_supersession_key(segment: str) -> str:
    return f"{SUPERSEDED}/{segment}.json"


def get_work_directory(segment: str) -> str:
    return f"{WORK}/{segment}"


def get_intermediate_key(segment: str, stage: str, attempt_id: str, name: str) -> str:
    """Each attempt has its own directory, so the previous result stays intact until the new one is complete."""
    return f"{get_work_directory(segment)}/{stage}/{attempt_id}/{name}"


def is_intermediate_key(key: str) -> bool:
    return key.startswith(f"{WORK}/")
