"""Detecting labelled segments whose published files are missing or have another size than their manifests record."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.records import Manifest, Outcome, StoredFile
from splatlabel.common.storage.keys import get_record_key
from splatlabel.common.storage.store import Store

PUBLISHING_STAGES = ("ingest", "publish")
"""The stages whose files are not intermediates. `ingest` has files only for an export."""
REPAIR_REMEDY = "repeat `splatlabel run` or `submit` to rebuild it"
_MAX_UNLISTED_FILE_COUNT = 64
"""For more files of one remote directory, a listing is faster than a request per file."""


def mark_damaged_segments(store: Store, outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """Return `outcomes`, with a failure for each labelled segment that has a damaged file. Nothing is written."""
    checked = dict(outcomes)
    for stage in PUBLISHING_STAGES:
        segments = [segment for segment, outcome in checked.items() if _has_published_files(outcome, stage)]
        for segment, error in _find_damage(store, segments, stage).items():
            checked[segment] = checked[segment].model_copy(
                update={"status": "failed", "stage": stage, "reason": str(error)}
            )
    return checked


def _has_published_files(outcome: Outcome, stage: str) -> bool:
    is_export = outcome.request is not None and outcome.request.source.is_export
    return outcome.status == "labelled" and (stage == "publish" or is_export)


def _find_damage(store: Store, segments: list[str], stage: str) -> dict[str, InputError]:
    """Return the first error in the files of `stage`, for each of `segments` that has one."""
    errors = {}
    files_by_segment = {}
    manifest_keys = [get_record_key(segment, stage) for segment in segments]
    for segment, key, content in zip(segments, manifest_keys, store.read_many(manifest_keys), strict=True):
        try:
            files_by_segment[segment] = _parse_files(content, store.get_url(key))
        except InputError as error:
            errors[segment] = error
    file_keys = (file.key for files in files_by_segment.values() for file in files)
    listed_sizes = {} if store.is_local else _list_sizes(store, file_keys)
    # A file that a listing does not confirm is requested singly, which also follows a symbolic link.
    unconfirmed = [
        (segment, file)
        for segment, files in files_by_segment.items()
        for file in files
        if listed_sizes.get(file.key) != file.size
    ]
    for (segment, file), size in zip(unconfirmed, store.get_sizes([file.key for _, file in unconfirmed]), strict=True):
        if size != file.size:
            problem = "the file is missing" if size is None else f"damaged: it has {size} bytes instead of {file.size}"
            errors.setdefault(segment, InputError(f"{store.get_url(file.key)}: {problem}", REPAIR_REMEDY))
    return errors


def _parse_files(manifest_content: bytes | None, url: str) -> Collection[StoredFile]:
    """Return a manifest's files except the preview, which no label depends on."""
    if (manifest := Manifest.parse(manifest_content, url)) is None:
        raise InputError(f"{url}: the file is missing", REPAIR_REMEDY)
    return [file for name, file in manifest.files.items() if name != artifacts.PREVIEW]


def _list_sizes(store: Store, file_keys: Iterable[str]) -> dict[str, int]:
    """Return the sizes, by key, in each directory that has many of `file_keys`."""
    file_counts = Counter(key.rpartition("/")[0] for key in file_keys)
    return {
        f"{directory}/{name}": size
        for directory, file_count in file_counts.items()
        if file_count > _MAX_UNLISTED_FILE_COUNT
        for name, size in store.list_sizes(directory).items()
    }
