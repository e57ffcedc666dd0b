"""Splitting segments into batches, and sharding the batches into Workflows below Argo's size limit."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

from hera.workflows import Workflow
from hera.workflows import models as m

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import hash_json
from splatlabel.config.stages import STAGES
from splatlabel.workflows.template import ALL_STAGES_ENTRYPOINT, get_stage_entrypoint

MAX_SEGMENTS_PER_WORKFLOW = 250
MAX_STATUS_BYTES = 512 * 1024
"""Half of the size at which Argo starts to compress a Workflow's status. The rest is headroom for retries."""
_NODE_BYTES = 800
_NODES_PER_BATCH = 2 * len(STAGES) + 1  # a stage is a retry node and a pod


@dataclass(frozen=True, kw_only=True)
class WorkflowParameters:
    """The parameters that all Workflows of one submission share."""

    source: str
    """Empty if the store has records of the segments."""
    out: str
    recipe: str
    catalog: str
    """Empty for none."""
    ingest: bool
    stage: str | None
    template: str
    namespace: str | None
    model_commits: str = ""
    """The result of `resolve_model_commits`. If it is empty, each pod resolves the revisions itself."""

    def __post_init__(self) -> None:
        for uri in (self.source, self.out):
            if "$" in uri or "{{" in uri or not uri.isprintable():
                raise InputError(
                    f"{uri!r}: a cluster would expand or drop part of this name", "use one without $ or {{"
                )


def get_store_label(out: str) -> dict[str, str]:
    """Return the Kubernetes label of the Workflows that write to the store `out`."""
    return {"splatlabel/out": hash_json(out)[:32]}


def plan_workflows(parameters: WorkflowParameters, segments: Sequence[str], *, batch_size: int) -> list[Workflow]:
    batches = [",".join(batch) for batch in batched(segments, batch_size)]
    return [_build_workflow(parameters, shard) for shard in _shard_batches(batches)]


def get_workflow_segments(workflow: m.Workflow) -> list[str]:
    parameters = workflow.spec.arguments.parameters if workflow.spec.arguments else None
    batches = next((parameter.value for parameter in parameters or () if parameter.name == "batches"), None)
    return [segment for batch in json.loads(batches or "[]") for segment in batch.split(",")]


def estimate_status_bytes(batch: str) -> int:
    """Return the bytes that `batch` adds to its Workflow's status. Each node has the ids in its name and inputs."""
    return _NODES_PER_BATCH * (_NODE_BYTES + 2 * len(batch.encode()))


def _shard_batches(batches: list[str]) -> Iterator[list[str]]:
    shard: list[str] = []
    for batch in batches:
        extended_shard = [*shard, batch]
        has_too_many_segments = sum(member.count(",") + 1 for member in extended_shard) > MAX_SEGMENTS_PER_WORKFLOW
        if shard and (has_too_many_segments or sum(map(estimate_status_bytes, extended_shard)) > MAX_STATUS_BYTES):
            yield shard
            extended_shard = [batch]
        shard = extended_shard
    if shard:
        yield shard


def _build_workflow(parameters: WorkflowParameters, batches: list[str]) -> Workflow:
    return Workflow(
        generate_name=f"{parameters.template}-",
        namespace=parameters.namespace,
        labels=get_store_label(parameters.out),
        workflow_template_ref=m.WorkflowTemplateRef(name=parameters.template),
        entrypoint=get_stage_entrypoint(parameters.stage) if parameters.stage else ALL_STAGES_ENTRYPOINT,
        arguments={
            "source": parameters.source,
            "out": parameters.out,
            "recipe": parameters.recipe,
            "catalog": parameters.catalog,
            "ingest": json.dumps(parameters.ingest),
            "model_commits": parameters.model_commits,
            "batches": json.dumps(batches, ensure_ascii=False),
        },
    )
