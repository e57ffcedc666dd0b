"""Resolving each Hub model of a submission to one commit, so that an upload during the run cannot mix two models."""

from collections.abc import Iterable

from splatlabel.common.errors import SplatlabelError
from splatlabel.common.models import checkpoints
from splatlabel.common.models.registry import MODELS_BY_STAGE, find_model
from splatlabel.common.models.settings import ModelSettings
from splatlabel.common.pipeline.records import RunRequest
from splatlabel.common.progress import log
from splatlabel.config.settings import resolve_settings


def resolve_model_commits(requests: Iterable[RunRequest]) -> str:
    """Return the value of `checkpoints.COMMITS_VARIABLE` for the pods that process `requests`.

    A model that this machine cannot resolve is omitted, since the pods may have other access to the Hub.
    """
    commits = {}
    for (model, revision), file_name in _list_hub_checkpoints(requests).items():
        try:
            commits[model, revision] = checkpoints.fetch_commit(model, revision, file_name)
        except SplatlabelError as error:
            log.warning("%s; each pod will resolve the revision `%s` itself", error.cause, revision)
    return checkpoints.encode_commits(commits)


def _list_hub_checkpoints(requests: Iterable[RunRequest]) -> dict[tuple[str, str], str]:
    """Return the name of one file of each Hub checkpoint, by (model, revision)."""
    file_names = {}
    for request in {request.model_dump_json(exclude={"source"}): request for request in requests}.values():
        for stage, settings in resolve_settings(request.preset, request.overrides).items():
            if isinstance(settings, ModelSettings) and not checkpoints.is_local_checkpoint(settings.model):
                for file_name in find_model(MODELS_BY_STAGE[stage], settings.model).checkpoint_files:
                    file_names[settings.model, settings.revision] = file_name
    return file_names
