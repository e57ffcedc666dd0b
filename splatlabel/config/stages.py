"""The pipeline's stages, in execution order."""

from splatlabel.common.pipeline.stage import Stage
from splatlabel.stages import depth, evaluate, fit, fuse, ingest, normals, publish, render, select

STAGES: dict[str, Stage] = {
    module.STAGE.name: module.STAGE for module in (ingest, select, depth, normals, fuse, fit, render, evaluate, publish)
}


def get_ancestors(stage: Stage) -> list[str]:
    """Return the names of the direct and transitive upstream stages of `stage`, in execution order."""
    ancestors = {name for parent in stage.upstream for name in (parent, *get_ancestors(STAGES[parent]))}
    return [name for name in STAGES if name in ancestors]
