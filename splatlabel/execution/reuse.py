"""Taking the results that are valid for a segment's request from another store, which is only read."""

from dataclasses import dataclass
from pathlib import Path

from splatlabel.common.pipeline.published_files import PublishedFiles
from splatlabel.common.pipeline.stage import Stage
from splatlabel.common.progress import log
from splatlabel.common.storage.keys import is_intermediate_key
from splatlabel.common.storage.store import Store
from splatlabel.config.stages import STAGES
from splatlabel.execution.stage_executor import commit_manifest
from splatlabel.state.segment import Segment
from splatlabel.state.segment_records import SegmentRecords


@dataclass(frozen=True)
class ReusedResult:
    stage: Stage
    origin: Segment

    def copy_to(self, segment: Segment, scratch_directory: Path) -> None:
        """Copy the files that `origin` still has, and then the manifest."""
        manifest = self.origin.manifests[self.stage.name]
        missing_names = self.origin.find_missing_files(self.stage)
        file_keys = [file.key for name, file in manifest.files.items() if name not in missing_names]
        published_paths = {
            key: path
            for key in file_keys
            if not is_intermediate_key(key) and (path := self.origin.store.fetch(key, scratch_directory))
        }
        if published_paths:
            PublishedFiles(segment.store, segment.id).reserve_keys(published_paths)
        for key in file_keys:
            segment.store.copy_from(self.origin.store, key, scratch_directory)
        commit_manifest(segment, self.stage, manifest)


def adopt_results(segment: Segment, origin_store: Store) -> list[ReusedResult]:
    """Return the results in `origin_store` of the stages that `segment` would otherwise have to run.

    They enter `segment.manifests` at once, for planning, but its store only through `ReusedResult.copy_to`.
    """
    origin = Segment(SegmentRecords(origin_store, segment.id), segment.request)
    if not origin.manifests:
        log.warning("warning: %s has no stage results of %s to reuse", origin_store.uri, segment.id)
    results = []
    for name, stage in STAGES.items():
        # `publish` always runs: it alone replaces the layers in an order that is safe for their readers.
        if name != "publish" and not segment.is_consistent(stage) and _is_reusable(segment, origin, stage):
            segment.manifests[name] = origin.manifests[name]
            results.append(ReusedResult(stage, origin))
    return results


def _is_reusable(segment: Segment, origin: Segment, stage: Stage) -> bool:
    manifest = origin.manifests.get(stage.name)
    if manifest is None or not segment.get_completed_manifests().keys() >= set(stage.upstream):
        return False
    is_published = not all(is_intermediate_key(file.key) for file in manifest.files.values())
    return segment.accepts_manifest(stage, manifest) and (not is_published or origin.has_files(stage))
