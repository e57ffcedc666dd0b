"""The JSON records under `segments/<segment>/` and `submissions/`."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from splatlabel.common.credentials import redact_credentials
from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.artifacts import StageResult
from splatlabel.common.pipeline.stage import Preset
from splatlabel.common.scan.source import Source
from splatlabel.common.storage.keys import get_record_key, get_submission_key
from splatlabel.common.storage.store import Store

type _RedactedText = Annotated[str, AfterValidator(redact_credentials)]
"""Text that version 0.1.0 may have stored with a secret in it."""


def hash_json(value: object) -> str:
    """Return the SHA-256 of `value` as JSON, independent of key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def get_utc_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Record(BaseModel):
    """Base class of the stored records. Their field names are part of the store's format."""

    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1

    @classmethod
    def load(cls, store: Store, segment: str, name: str) -> Self | None:
        """Return the record `name` of `segment`, or None if it does not exist."""
        key = get_record_key(segment, name)
        return cls.parse(store.read(key), store.get_url(key))

    @classmethod
    def parse(cls, content: bytes | None, url: str) -> Self | None:
        """Return the record in `content`, or None for None. `url` names the file in errors."""
        try:
            return None if content is None else cls.model_validate_json(content)
        except ValidationError as error:
            raise InputError(
                f"{url}: damaged, or written by a newer splatlabel", "upgrade, or delete it and run again"
            ) from error

    def save(self, store: Store, segment: str, name: str) -> None:
        self.write(store, get_record_key(segment, name))

    def write(self, store: Store, key: str) -> None:
        store.write(key, self.model_dump_json(indent=1).encode())


class RunRequest(Record):
    """The source and settings requested for a segment. Later commands inherit them."""

    source: Source
    preset: Preset
    overrides: dict[str, dict[str, Any]]
    """The settings that the user gave, by stage."""


class CachedDigest(BaseModel):
    """The digest of some of a source's files, which is valid while their version tag is unchanged."""

    model_config = ConfigDict(frozen=True)

    version_tag: str
    digest: str = ""
    """Empty if reading a remote source has been deferred."""
    adopted_digest: str = ""
    """The digest of the content that a result without a digest in its fingerprint was computed from."""

    @property
    def fingerprint_digest(self) -> str:
        return "" if self.digest == self.adopted_digest else self.digest


class SourceRecord(Record):
    """The content of a segment's source when it was last examined.

    It is separate from `RunRequest`, because touching a file changes this record but must not change the request.
    """

    uris: list[str] = []
    """Every URI at which the segment has been found."""
    content_id: str
    content: CachedDigest
    laser: CachedDigest | None = None
    """None for an export, and until `evaluate` needs the laser layers."""
    sketches: dict[str, list[int]] = {}
    """For an export: the MinHash sketch of each image stream."""
    unsketched_versions: list[str] = []
    """The segments without a `SourceRecord` whose source layers are of the same capture."""

    def apply_digests(self, source: Source) -> Source:
        """Return `source` with the content id and digests of this record."""
        return source.model_copy(
            update={
                "content_id": self.content_id,
                "content_digest": self.content.fingerprint_digest,
                "laser_digest": self.laser.fingerprint_digest if self.laser else "",
            }
        )


class Attempt(Record):
    """A stage execution without a result. It is written before the stage starts, so a killed worker leaves one."""

    state: Literal["running", "stopped", "failed"]
    request: RunRequest
    reason: _RedactedText = ""
    failed_at: str = ""
    tries: int = 0
    """The number of times that the stage was started."""
    deaths: int = 0
    """The number of earlier attempts, since the last recorded failure, whose process was killed."""


class StageTiming(BaseModel):
    model_config = ConfigDict(frozen=True)

    device: str
    seconds: float
    finished_at: str


class Outcome(Record):
    """A segment's status. It summarises the other records, so that a query reads one file per segment."""

    status: Literal["labelled", "skipped", "failed", "unfinished"]
    stage: str
    reason: _RedactedText = ""
    request: RunRequest | None = None
    """The segment's request; for a failure, the request that failed. None if a record is unreadable."""
    failed_at: str = ""
    recipe: str = ""
    """Hash of every stage's version and settings, from `compute_recipe_hash`."""
    done: dict[str, StageTiming] = {}
    """The timing of each completed stage."""
    running: list[str] = []

    @property
    def is_final(self) -> bool:
        """Whether `status` is one that `Segment.get_final_status` returns."""
        return self.status in ("labelled", "skipped")


class ClusterTarget(BaseModel):
    """The namespace, WorkflowTemplate and images that a submission used."""

    model_config = ConfigDict(frozen=True)

    namespace: str
    template: str
    images: dict[str, str]


class Submission(Record):
    """Segments that were requested together. It is the store's only record of those that have not started."""

    segments: list[str]
    preset: Preset | None
    overrides: dict[str, dict[str, Any]]
    target: ClusterTarget | None
    submitted_at: str

    @property
    def key(self) -> str:
        return get_submission_key(hash_json(self.model_dump(exclude={"submitted_at"}))[:16])


class StoredFile(BaseModel):
    model_config = ConfigDict(frozen=True)

    key: str
    size: int
    sha256: str


class Manifest(Record):
    """A stage's result. It is written last: without it the stage's files are ignored."""

    fingerprint: str
    """Hash of the stage's version, settings, model revision and inputs."""
    settings: dict[str, Any]
    """The settings as hashed into `fingerprint`. A rerun with equivalent settings retains them."""
    model_revision: str
    inputs: dict[str, str]
    """The `identity` of each upstream result that it was made from."""
    files: dict[str, StoredFile]
    facts: dict[str, Any]
    """The stage's `StageResult` as JSON. Read it with `parse_result`."""
    skipped: str | None
    """The reason, if this stage skipped the scan."""
    device: str
    seconds: float
    finished_at: str
    skip_settings: dict[str, Any] = {}
    """If `ingest` skipped the scan, the settings of `select` that decided it."""
    original_identity: str = ""
    """The `identity` from before image tables were extracted into `files`, which invalidates no later stage."""

    @property
    def identity(self) -> str:
        """A hash that changes with `fingerprint`, and also when a rerun writes different bytes."""
        checksums = {name: file.sha256 for name, file in self.files.items()}
        return self.original_identity or hash_json([self.fingerprint, checksums])

    def parse_result[R: StageResult](self, result_type: type[R]) -> R:
        return result_type.model_validate(self.facts)
