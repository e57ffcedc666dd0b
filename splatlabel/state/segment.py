"""Fingerprints: which of a segment's stored results are valid for a request."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.label_format import LabelFormat
from splatlabel.common.pipeline.records import Manifest, RunRequest, hash_json
from splatlabel.common.pipeline.stage import Stage
from splatlabel.common.storage.keys import is_intermediate_key
from splatlabel.config.settings import is_equivalent, resolve_settings
from splatlabel.config.stages import STAGES, get_ancestors
from splatlabel.state.segment_records import SegmentRecords

LASER_STAGE = "evaluate"
"""The only stage that reads a source's laser layers."""


class Segment:
    """A segment's records, evaluated against the source and settings of `request`."""

    def __init__(self, records: SegmentRecords, request: RunRequest, *, skips_short_exports: bool = False) -> None:
        """With `skips_short_exports`, `ingest` does not convert an export that `select` is certain to skip."""
        self.skips_short_exports = skips_short_exports
        self.id = records.segment
        self.store = records.store
        self.records = records
        self.manifests = records.manifests
        self.request = request
        self.settings = resolve_settings(request.preset, request.overrides)

    def get_model_revision(self, stage: Stage, recorded_revision: str = "") -> str:
        """Return the id of the checkpoint that `stage` loads, or an empty string if it has no model."""
        if stage.get_model_revision is None:
            return ""
        return stage.get_model_revision(self.settings[stage.name], recorded_revision, self.id)

    def compute_fingerprint(self, stage: Stage, setting_values: Mapping[str, Any], model_revision: str) -> str:
        """Return the hash of the stage's version and current inputs, `setting_values` and `model_revision`."""
        source = self.request.source
        inputs = {name: self.manifests[name].identity for name in stage.upstream}
        if stage.name == LASER_STAGE and source.laser_digest:
            inputs["laser"] = source.laser_digest
        return hash_json([stage.name, stage.version, setting_values, model_revision, inputs or source.content_key])

    def is_consistent(self, stage: Stage) -> bool:
        """Return whether the stage's result matches its current version, inputs and result-affecting settings.

        The checkpoint is not checked, so that a downstream worker does not need access to it.
        """
        return stage.name in self.manifests and self.accepts_manifest(stage, self.manifests[stage.name])

    def accepts_manifest(self, stage: Stage, manifest: Manifest) -> bool:
        """Return whether `stage` would be consistent with `manifest` as its result."""
        if not all(name in self.manifests for name in stage.upstream):
            return False
        if manifest.skip_settings and manifest.skip_settings != self.length_settings:
            return False
        if not is_equivalent(stage.name, manifest.settings, self.settings[stage.name]):
            return False
        # With the recorded settings, only another version or other inputs give a different fingerprint.
        return manifest.fingerprint == self.compute_fingerprint(stage, manifest.settings, manifest.model_revision)

    def is_current(self, stage: Stage) -> bool:
        """Return whether the stage's result is consistent and was made with the current checkpoint."""
        if not self.is_consistent(stage):
            return False
        recorded_revision = self.manifests[stage.name].model_revision
        return recorded_revision == self.get_model_revision(stage, recorded_revision)

    @property
    def length_settings(self) -> dict[str, Any]:
        """The settings of `select` that decide whether the scan is too short."""
        return self.settings["select"].model_dump(include={"min_frames", "window_s"})

    @property
    def label_format(self) -> LabelFormat:
        return LabelFormat.from_render_settings(self.settings["render"].model_dump())

    def find_missing_files(self, stage: Stage) -> set[str]:
        """Return the names of the files in the stage's manifest that do not exist with their recorded size."""
        files = self.manifests[stage.name].files
        file_keys = [file.key for file in files.values()]
        # Layers have fixed keys, so an interrupted attempt may have replaced some of them.
        if self.records.get_attempt_count(stage.name) and not all(map(is_intermediate_key, file_keys)):
            return set(files)
        sizes = parallel_map(self.store.get_size, file_keys, max_workers=self.store.max_concurrent_requests)
        return {name for (name, file), size in zip(files.items(), sizes, strict=True) if size != file.size}

    def has_files(self, stage: Stage) -> bool:
        return not self.find_missing_files(stage)

    def get_input_names(self, stage: Stage, upstream: str) -> set[str]:
        """Return the names of the files of `upstream` that `stage` reads. Its label inputs may not exist yet."""
        names = {
            name
            for name in self.manifests[upstream].files
            if not artifacts.LABEL_INPUT_PATTERN.fullmatch(name) and stage.reads_input(upstream, name)
        }
        return names | {self.label_format.table_name} if upstream == "select" and stage.reads_label_inputs else names

    def is_rebuild_required(self, stage: Stage, *, is_requested: bool) -> bool:
        """Return whether the current `stage` must run again to replace a missing file.

        Unless its files `is_requested`, only a published file or an input of an unfinished stage matters.
        """
        files = self.manifests[stage.name].files
        missing = {
            name for name in self.find_missing_files(stage) if not artifacts.is_extracted_table(stage.name, name)
        }
        if not missing or is_requested or not all(is_intermediate_key(files[name].key) for name in missing):
            return bool(missing)
        completed = self.get_completed_manifests()
        return any(
            reader.name not in completed or not self.has_files(reader)
            for reader in STAGES.values()
            if stage.name in reader.upstream and missing & self.get_input_names(reader, stage.name)
        )

    def find_tables_to_extract(self) -> set[str]:
        """Return the names of the missing image tables of `select`, or none if its other files are incomplete."""
        if self.manifests["select"].skipped:
            return set()
        missing = self._find_missing_inputs(STAGES["render"], "select")
        return missing if all(artifacts.is_extracted_table("select", name) for name in missing) else set()

    def get_completed_manifests(self) -> dict[str, Manifest]:
        """Return the manifests of the stages that are consistent, as all their ancestors are."""
        completed: dict[str, Manifest] = {}
        for name, stage in STAGES.items():
            if all(upstream in completed for upstream in stage.upstream) and self.is_consistent(stage):
                completed[name] = self.manifests[name]
        return completed

    def get_skipping_stage(self) -> str | None:
        """Return the name of the stage that skipped the scan, if any."""
        return next((name for name, manifest in self.get_completed_manifests().items() if manifest.skipped), None)

    def get_final_status(self, stale_stages: Collection[str] = ()) -> Literal["labelled", "skipped"] | None:
        """Return how the segment finished, or None if work remains. This is the definition of "finished".

        `stale_stages` must run again regardless of their manifests. Intermediates need not exist.
        """
        if skipping_stage := self.get_skipping_stage():
            deciding_stages = {skipping_stage, *get_ancestors(STAGES[skipping_stage])}
            return "skipped" if deciding_stages.isdisjoint(stale_stages) else None
        if stale_stages or len(self.get_completed_manifests()) < len(STAGES):
            return None
        return "labelled" if self.has_files(STAGES["ingest"]) and self.has_files(STAGES["publish"]) else None

    def require_upstream(self, stage: Stage) -> None:
        """Raise `InputError` if the result of an ancestor of `stage` is missing or out of date."""
        for name in get_ancestors(stage):
            if not self.is_consistent(STAGES[name]):
                raise self._make_upstream_error(name, "is out of date" if name in self.manifests else "is missing")

    def require_inputs(self, stage: Stage, upstream_names: Collection[str]) -> None:
        """Raise `InputError` if a file that `stage` needs from one of `upstream_names` is missing."""
        for name in upstream_names:
            missing = self._find_missing_inputs(stage, name)
            if missing and all(map(artifacts.LABEL_INPUT_PATTERN.fullmatch, missing)):
                raise InputError(
                    f"{self.id}: `select` has not decoded the frames for these `render.frames` and `render.size`",
                    "run `splatlabel stage select` with the same settings first",
                    upstream=name,
                )
            if missing:
                raise self._make_upstream_error(name, "has been removed")

    def _find_missing_inputs(self, stage: Stage, upstream: str) -> set[str]:
        missing = self.find_missing_files(STAGES[upstream])
        if upstream == "ingest":  # its files are published, so the segment cannot finish without them
            return missing
        return self.get_input_names(stage, upstream) - (self.manifests[upstream].files.keys() - missing)

    def _make_upstream_error(self, name: str, state: str) -> InputError:
        return InputError(
            f"{self.id}: the result of `{name}` {state}", f"run `splatlabel stage {name}` first", upstream=name
        )
