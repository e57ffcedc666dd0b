"""The context of a running stage: its settings, verified inputs and output paths."""

import hashlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from splatlabel.common.errors import CorruptResultError
from splatlabel.common.pipeline.artifacts import StageResult
from splatlabel.common.pipeline.published_files import PublishedFiles
from splatlabel.common.pipeline.records import Manifest, StoredFile
from splatlabel.common.pipeline.stage import Preset, Settings
from splatlabel.common.scan.source import SCORING_LAYERS, SOURCE_LAYERS, Source
from splatlabel.common.storage.keys import get_intermediate_key, get_record_key, is_intermediate_key
from splatlabel.common.storage.store import Store


def _compute_sha256(path: Path) -> str:
    """Return the file's SHA-256. An unchanged file is read once, however many stages use it."""
    stat = path.stat()
    return _compute_cached_sha256(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=64)
def _compute_cached_sha256(path: Path, _version_tag: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(kw_only=True)
class Job[S: Settings]:
    """One execution of a stage on a segment. Its outputs are not in the store before `upload_outputs`."""

    stage: str
    settings: S
    source: Source
    preset: Preset
    device: str
    fingerprint: str
    upstream: Mapping[str, Manifest]
    store: Store
    scratch_directory: Path
    """A local directory that exists while the segment is being processed."""
    check_length: Callable[[Sequence[int]], None] | None = None
    """For `ingest`: given the frames' timestamps in nanoseconds, it raises `SkipScan` if `select` is certain to."""
    uploaded_files: dict[str, StoredFile] = field(default_factory=dict)
    _pending_keys: dict[str, str] = field(default_factory=dict)
    _attempt_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    @property
    def segment(self) -> str:
        return self.source.segment

    @property
    def cache_directory(self) -> Path:
        """The local directory of downloaded inputs and pending outputs, laid out by store key."""
        return self.scratch_directory / "store"

    def get_result[R: StageResult](self, result_type: type[R]) -> R:
        """Return the result of the upstream stage that `result_type` belongs to."""
        return self.upstream[result_type.stage].parse_result(result_type)

    def has_input(self, stage: str, name: str) -> bool:
        return name in self.upstream[stage].files

    def fetch_input(self, stage: str, name: str) -> Path:
        """Return a local path to the file `name` of the upstream `stage`, verified against its manifest."""
        file = self.upstream[stage].files[name]
        path = self.store.fetch(file.key, self.cache_directory)
        if path is not None and _compute_sha256(path) == file.sha256:
            return path
        url = self.store.get_url(file.key)
        if Manifest.load(self.store, self.segment, stage) != self.upstream[stage]:
            raise CorruptResultError(f"{url}: another worker replaced it", "try again")
        if path is not None:
            # The size check before a stage detects a missing file but not a corrupt one, so invalidate the result.
            self.store.remove(get_record_key(self.segment, stage))
        raise CorruptResultError(f"{url}: missing or corrupt", f"run `{stage}` again", upstream=stage)

    def fetch_source_layers(self, layers: Sequence[str] = ()) -> dict[str, tuple[Path, str]]:
        """Return the local path and display URL of each of `layers` (default: those that this stage reads)."""
        if self.source.is_export:
            files = self.upstream["ingest"].files
            return {layer: (self.fetch_input("ingest", layer), self.store.get_url(files[layer].key)) for layer in files}
        layers = layers or (SCORING_LAYERS if self.stage == "evaluate" else SOURCE_LAYERS)
        return self.source.fetch_layers(layers, self.source.get_download_directory(self.scratch_directory))

    def create_output_path(self, name: str, *, key: str | None = None) -> Path:
        """Return the local path for the output `name`, stored at `key` or by default as an intermediate."""
        self._pending_keys[name] = key or get_intermediate_key(self.segment, self.stage, self._attempt_id, name)
        path = self.cache_directory / self._pending_keys[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def upload_outputs(self, *, invalidated_keys: Sequence[str] = ()) -> None:
        """Move the pending outputs into the store, unless one would replace a foreign file.

        `invalidated_keys` are outputs whose previous version is deleted before the first upload.
        """
        fixed_keys = [key for key in self._pending_keys.values() if not is_intermediate_key(key)]
        if fixed_keys:
            paths_by_key = {key: self.cache_directory / key for key in fixed_keys}
            PublishedFiles(self.store, self.segment).reserve_keys(paths_by_key)
        for key in invalidated_keys:
            self.store.remove(key)
        for name, key in self._pending_keys.items():
            path = self.cache_directory / key
            self.uploaded_files[name] = StoredFile(key=key, size=path.stat().st_size, sha256=_compute_sha256(path))
            self.store.upload(path, key)
        self._pending_keys.clear()
