"""Locating a model's checkpoint files, on disk or on the Hugging Face Hub."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

from splatlabel.common.errors import InputError, TransientError
from splatlabel.common.process_settings import HUB_HEADERS

COMMITS_VARIABLE = "SPLATLABEL_MODEL_COMMITS"
"""The environment variable through which a submission gives its pods the commit of each `model@revision`."""
_CHECKPOINT_REMEDY = (
    "pass a directory that contains the weights with --set depth.model=DIRECTORY and "
    "--set normals.model=DIRECTORY, or label without neural networks with --preset offline"
)
_TRANSIENT_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def is_local_checkpoint(model: str) -> bool:
    return Path(model).expanduser().exists() or model.startswith(("/", ".", "~"))


@cache
def resolve_checkpoint_files(model: str, revision: str, file_names: tuple[str, ...]) -> tuple[Path, ...]:
    """Return the local path of each of `file_names`, downloading it if necessary.

    `model` is a directory, a Hub repository or, for a single-file checkpoint, the file itself.
    """
    local_path = Path(model).expanduser()
    if local_path.is_file() and len(file_names) == 1:
        return (local_path,)
    if is_local_checkpoint(model):
        if missing_names := [name for name in file_names if not (local_path / name).is_file()]:
            raise make_checkpoint_error(model, f"{missing_names[0]} is not there")
        return tuple(local_path / name for name in file_names)
    from huggingface_hub import hf_hub_download  # slow to import, and the stage declarations import this module

    revision = _get_submitted_commit(model, revision) or revision
    paths = []
    with _translate_hub_errors(model, "the weights could not be downloaded"):
        for name in file_names:
            paths.append(Path(hf_hub_download(model, name, revision=revision, headers=HUB_HEADERS)))
            revision = paths[0].parent.name  # the commit, so that an upload in between cannot mix two checkpoints
    return tuple(paths)


def fetch_commit(model: str, revision: str, file_name: str) -> str:
    """Return the commit that `revision` of the Hub repository `model` refers to now. It must have `file_name`."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with _translate_hub_errors(model, "its commit could not be resolved"):
        metadata = get_hf_file_metadata(hf_hub_url(model, file_name, revision=revision), headers=HUB_HEADERS)
    return metadata.commit_hash or revision


def encode_commits(commits: Mapping[tuple[str, str], str]) -> str:
    """Return `commits`, by (model, revision), percent-encoded so that neither Argo nor Kubernetes expands them."""
    return urlencode({f"{model}@{revision}": commit for (model, revision), commit in commits.items()}, safe="/@")


def _get_submitted_commit(model: str, revision: str) -> str | None:
    from huggingface_hub import is_offline_mode

    if is_offline_mode():  # the cache may hold only an earlier commit, and cannot change
        return None
    return dict(parse_qsl(os.environ.get(COMMITS_VARIABLE, ""))).get(f"{model}@{revision}")


@contextmanager
def _translate_hub_errors(model: str, failure: str) -> Iterator[None]:
    """Convert an error of the Hub client to `TransientError` if a retry may succeed, and otherwise to `InputError`."""
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # the Hub client raises its HTTP library's exceptions as well as its own
        # When a request fails and the file is not in the cache, the client reports the latter.
        reason = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(reason, errors.HfHubHTTPError):
            status = reason.response.status_code
            description = f"HTTP {status}"
            is_transient = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _TRANSIENT_CLIENT_STATUSES
        else:
            description = type(reason).__name__
            permanent_types = (errors.OfflineModeIsEnabled, errors.FileMetadataError, ValueError, PermissionError)
            is_transient = not isinstance(reason, (*permanent_types, errors.LocalEntryNotFoundError))
        if is_transient:
            raise TransientError(f"{model}: {failure} ({description})", f"try again, {_CHECKPOINT_REMEDY}") from error
        raise make_checkpoint_error(model, f"{failure} ({description})") from error


@cache
def compute_checkpoint_id(model: str, revision: str, file_names: tuple[str, ...], recorded_id: str) -> str:
    """Return the SHA-256 of a local checkpoint, or `model@commit` for one on the Hub.

    For a Hub model a non-empty `recorded_id` takes precedence, so that validating a stored result downloads nothing
    and a new commit on the Hub does not invalidate a corpus.
    """
    if not Path(model).expanduser().exists():
        # The Hub cache names each snapshot directory after its commit.
        return recorded_id or f"{model}@{resolve_checkpoint_files(model, revision, file_names)[-1].parent.name}"
    digest = hashlib.sha256()
    for path in resolve_checkpoint_files(model, revision, file_names):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()}"


def make_checkpoint_error(model: str, cause: str) -> InputError:
    return InputError(f"{model}: {cause}", _CHECKPOINT_REMEDY)
