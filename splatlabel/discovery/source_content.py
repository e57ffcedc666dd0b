"""Resolution of a source's content digests. Its files are read only if their version tags have changed.

A result that was computed before digests existed has none in its fingerprint. If the source is still what that result
was computed from, the current digest is *adopted*: it is recorded, and stays out of the fingerprint.
"""

import shutil
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from splatlabel.common.errors import InputError, SkipScan
from splatlabel.common.pipeline.artifacts import EvaluateResult
from splatlabel.common.pipeline.records import CachedDigest, Manifest, SourceRecord, StageTiming
from splatlabel.common.scan.source import LASER_LAYERS, SOURCE_LAYERS, Source
from splatlabel.common.storage.store import Store
from splatlabel.discovery.source_versions import SourceVersion, VersionReader

_TIMESTAMP_TRUNCATION_S = 1


def is_modified_since(version: SourceVersion, result: Manifest | StageTiming) -> bool:
    """Return whether a file has changed since the stage of `result` started."""
    finished_at_s = datetime.fromisoformat(result.finished_at).timestamp() + _TIMESTAMP_TRUNCATION_S
    return version.changed_at_s > finished_at_s - result.seconds


class ContentResolver:
    """Computes the `SourceRecord` of one source, as its files are now. It writes nothing to the store."""

    def __init__(
        self,
        store: Store,
        source: Source,
        *,
        stored_source: Source | None,
        manifests: Mapping[str, Manifest],
        version_reader: VersionReader,
        scratch_directory: Path,
    ) -> None:
        """`stored_source` and `manifests` are from the segment's records. Stages reuse the downloads."""
        self._store = store
        self._source = source
        self._stored_source = stored_source
        self._manifests = manifests
        self._version_reader = version_reader
        self._download_directory = source.get_download_directory(scratch_directory)
        self._comparison_directory = scratch_directory / "comparison"

    def resolve_record(self, previous: SourceRecord | None, *, include_laser: bool) -> SourceRecord:
        """Return `previous` brought up to date. Separate laser layers are read only with `include_laser`."""
        source = self._source
        version = self._version_reader.read_version(source, SOURCE_LAYERS)
        if previous and previous.content.version_tag == version.tag:
            record = previous
        else:
            version.wait_for_clock_tick()
            shutil.rmtree(self._download_directory, ignore_errors=True)  # it may have an earlier version
            record = self._hash_export(previous, version) if source.is_export else self._hash_layers(previous, version)
        laser = previous.laser if previous else None
        if include_laser and not source.is_export:
            laser = self._resolve_laser_digest(laser)
        known_uris = previous.uris if previous else [(self._stored_source or source).uri]
        return record.model_copy(update={"laser": laser, "uris": list(dict.fromkeys([*known_uris, source.uri]))})

    def _hash_export(self, previous: SourceRecord | None, version: SourceVersion) -> SourceRecord:
        # Imported lazily: the readers need SciPy and OpenCV, which a repeated run on a corpus does not.
        from splatlabel.stages.ingest.content import hash_capture
        from splatlabel.stages.ingest.readers import read_segment_capture

        capture = read_segment_capture(self._source)
        content_id = capture.to_source().content_id
        digest, sketches = hash_capture(capture, self._download_directory)
        adopted_digest = previous.content.adopted_digest if previous else ""
        if previous is None and self._has_undigested_result(content_id) and self._matches_ingested_layers(version):
            adopted_digest = digest
        content = CachedDigest(version_tag=version.tag, digest=digest, adopted_digest=adopted_digest)
        return SourceRecord(content_id=content_id, content=content, sketches=sketches)

    def _hash_layers(self, previous: SourceRecord | None, version: SourceVersion) -> SourceRecord:
        """A result without a digest is adopted by its `content_id`, since nothing else was recorded about its input."""
        content_id = self._source.resolve_content_id().content_id
        cached = previous.content if previous else None
        can_adopt = not (cached and cached.digest) and self._has_undigested_result(content_id)
        content = self._compute_layer_digest(SOURCE_LAYERS, cached, version, can_adopt=can_adopt)
        return SourceRecord(content_id=content_id, content=content)

    def _resolve_laser_digest(self, cached: CachedDigest | None) -> CachedDigest:
        version = self._version_reader.read_version(self._source, LASER_LAYERS)
        if cached and cached.version_tag == version.tag:
            return cached
        if cached:
            shutil.rmtree(self._download_directory, ignore_errors=True)
        version.wait_for_clock_tick()
        can_adopt = not (cached and cached.digest) and self._is_laser_scored(version)
        return self._compute_layer_digest(LASER_LAYERS, cached, version, can_adopt=can_adopt)

    def _compute_layer_digest(
        self, layers: tuple[str, ...], cached: CachedDigest | None, version: SourceVersion, *, can_adopt: bool
    ) -> CachedDigest:
        if can_adopt and cached is None and "://" in self._source.uri:
            # The download is deferred until the tag changes, because a labelled corpus can have terabytes.
            return CachedDigest(version_tag=version.tag)
        digest = self._source.compute_layer_digest(layers, self._download_directory)
        adopted_digest = digest if can_adopt else cached.adopted_digest if cached else ""
        return CachedDigest(version_tag=version.tag, digest=digest, adopted_digest=adopted_digest)

    def _has_undigested_result(self, content_id: str) -> bool:
        """Return whether the segment was ingested from `content_id`, without a content digest."""
        stored = self._stored_source
        if stored is None or "ingest" not in self._manifests:
            return False
        return stored.content_id == content_id and not stored.content_digest

    def _matches_ingested_layers(self, version: SourceVersion) -> bool:
        manifest = self._manifests["ingest"]
        is_at_ingested_uri = self._stored_source is not None and self._stored_source.uri == self._source.uri
        if is_at_ingested_uri and not is_modified_since(version, manifest):
            return True
        # Touching or copying a file also changes its time, so only its content can decide.
        from splatlabel.stages.ingest.comparison import IngestedScan
        from splatlabel.stages.ingest.readers import read_segment_capture

        segment = self._source.segment
        directory = self._comparison_directory
        try:
            stored_scan = IngestedScan.from_manifest(self._store, segment, manifest, directory)
            capture = read_segment_capture(self._source, self._download_directory)
            return stored_scan is not None and stored_scan.is_equivalent(
                IngestedScan.from_capture(capture, segment, manifest.settings["crf"], directory)
            )
        except (InputError, SkipScan):  # the stages run again, and either repair the layers or report the cause
            return False

    def _is_laser_scored(self, version: SourceVersion) -> bool:
        """Return whether `evaluate` has scored the current laser layers, without a laser digest."""
        stored = self._stored_source
        manifest = self._manifests.get("evaluate")
        if stored is None or stored.laser_digest or manifest is None:
            return False
        has_laser_scores = not manifest.skipped and "laser" in manifest.parse_result(EvaluateResult).scores
        if not self._source.has_layers(LASER_LAYERS):
            return True
        # A copy at another URI has newer files, but is not evidence of an edit.
        return has_laser_scores and not (stored.uri == self._source.uri and is_modified_since(version, manifest))
