"""The shell commands that retry a failed stage."""

import shlex
from functools import cache
from importlib.metadata import version
from pathlib import Path

from splatlabel.common.credentials import redact_credentials
from splatlabel.common.pipeline.records import ClusterTarget, Outcome
from splatlabel.common.storage.store import Store
from splatlabel.config import serialization
from splatlabel.config.stages import STAGES

_AWS_VARIABLE_SUFFIXES = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "ENDPOINT_URL", "DEFAULT_REGION")


def build_retry_commands(store: Store, segment: str, outcome: Outcome, target: ClusterTarget | None) -> dict[str, str]:
    """Return the `local`, `container` and `workflow` commands that retry the stage at which `segment` failed."""
    stage = outcome.stage
    request = outcome.request
    source_uri = redact_credentials(request.source.uri) if request else ""  # version 0.1.0 could store a signed URL
    source_uris = [source_uri] if source_uri and STAGES[stage].reads_source else []
    arguments = [*(source_uris if stage in ("ingest", "select") else []), "--out", store.uri, "--segment", segment]
    if request:
        arguments += ["--preset", request.preset]
        arguments += _repeat_option("--set", serialization.format_assignments(request.overrides))
    cluster_arguments = ["--namespace", target.namespace, "--template", target.template] if target else []
    commands = {
        "local": ["splatlabel", "stage", stage, *arguments],
        "container": [*_build_docker_command(stage, target, store, source_uris), *arguments],
        "workflow": ["splatlabel", "submit", *arguments, "--stage", stage, *cluster_arguments],
    }
    return {kind: shlex.join(command) for kind, command in commands.items()}


def _build_docker_command(stage: str, target: ClusterTarget | None, store: Store, source_uris: list[str]) -> list[str]:
    """Return the `docker run` command up to the image. Credentials are passed by variable name, never by value."""
    image = target.images[stage] if target else _get_local_image(stage)
    command = ["docker", "run", "--rm"]
    if STAGES[stage].node_type == "gpu" and not image.endswith("-cpu"):
        command += ["--gpus", "all"]
    if store.is_local:
        store_stat = Path(store.uri).stat()
        command += ["--user", f"{store_stat.st_uid}:{store_stat.st_gid}", "--volume", f"{store.uri}:{store.uri}"]
    local_sources = [uri for uri in source_uris if uri.startswith("/") and uri != store.uri]
    command += _repeat_option("--volume", [f"{path}:{path}:ro" for path in local_sources])
    if any("://" in uri for uri in (store.uri, *source_uris)):
        command += _repeat_option("--env", [f"AWS_{suffix}" for suffix in _AWS_VARIABLE_SUFFIXES])
    return [*command, image]


@cache
def _get_local_image(stage: str) -> str:
    return f"localhost/splatlabel/{stage}:{version('splatlabel')}"


def _repeat_option(option: str, values: list[str]) -> list[str]:
    return [argument for value in values for argument in (option, value)]
