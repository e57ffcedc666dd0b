"""Run `ingest`."""

from splatlabel.common.pipeline.artifacts import IngestResult
from splatlabel.common.pipeline.job import Job
from splatlabel.stages.ingest import IngestSettings


def run(job: Job[IngestSettings]) -> IngestResult:
    if not job.source.is_export:
        return IngestResult(summary="not needed")
    # Imported lazily: the `select` image runs this stage for a corpus, and has no decoders for exports.
    from splatlabel.stages.ingest.conversion import convert_export

    return convert_export(job)
