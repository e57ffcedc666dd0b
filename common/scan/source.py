"""The location and identity of a segment's input."""

import hashlib
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from splatlabel.common.errors import InputError
from splatlabel.common.storage.archive import ReadableStore, open_uri
from splatlabel.common.storage.checksums import compute_file_crc32
from splatlabel.common.storage.store import Store

SOURCE_LAYERS = ("base", "calibration", "video_wide", "video_ultrawide", "depth")
LASER_LAYERS = ("gt_depth", "gt_poses")
"""Ground truth of schema v2. It is excluded from `content_id`, since only evaluation may read it."""
SCORING_LAYERS = ("base", "calibration", "depth", *LASER_LAYERS)
OPTIONAL_LAYERS = ("video_ultrawide", *LASER_LAYERS)
STORED_LAYER_NAMES = {layer: (layer,) for layer in SOURCE_LAYERS + LASER_LAYERS} | {"depth": ("depth", "arkit_depth")}
"""The accepted directory or file names of each layer."""
CATALOG_SCHEMES = ("rerun://", "rerun+http://", "rerun+https://")
APP_SUBDIRECTORY_NAMES = ("keyframes", "exr_rgbd")
"""Directory names that an app chooses. The user's name for the capture is that of the parent directory."""
MASKS_DIRECTORY = "masks"
SHARED_CALIBRATION_NAMES = {"replica": "cam_params.json", "sevenscenes": "camera-intrinsics.txt"}
"""By `Source.kind`, the file that a reader also looks for in the export's parent directory."""
MAX_EXPORT_DEPTH = 2
"""The levels of subdirectories that an export's files can be in, as in `depth/depth/0.png`."""
_RRD_KINDS = ("corpus", "scan", "catalog")
_HASHED_TAIL_BYTES = 1 << 20  # covers the whole of a typical calibration layer


def normalize_source_uri(uri: str) -> str:
    """Return `uri` in the form that is stored and passed to pods. Only a local path has no `://`."""
    return uri if uri.startswith(CATALOG_SCHEMES) else Store(uri).uri


def get_app_parent_uri(uri: str) -> str | None:
    """Return the parent of an export whose directory has one of `APP_SUBDIRECTORY_NAMES`, and otherwise None."""
    parent_uri, _, name = uri.rpartition("/")
    return parent_uri if name.lower() in APP_SUBDIRECTORY_NAMES else None


def get_file_sizes(store: ReadableStore, keys: Sequence[str]) -> dict[str, int]:
    """Return the size in bytes of each of `keys` that exists."""
    sizes = store.get_sizes(keys) if isinstance(store, Store) else map(store.get_size, keys)
    return {key: size for key, size in zip(keys, sizes, strict=True) if size is not None}


class Source(BaseModel):
    """The read-only input of one scan."""

    model_config = ConfigDict(frozen=True)

    kind: str
    """`corpus` (`<layer>/<segment>.rrd`), `scan` (`<layer>.rrd`), `catalog` (a dataset of a running catalog), or the
    `Capture.kind` of an export."""
    uri: str
    segment: str
    content_id: str = ""
    """A hash of what is cheap to read, such as poses and file sizes. Like the digests, it is independent of `uri`."""
    content_digest: str = ""
    """A hash of all the content that the labels depend on. It is empty for a catalog, and for an adopted digest."""
    laser_digest: str = ""
    """Likewise for separate laser layers, on which only the scores depend."""
    size_bytes: int = 0
    """Total size of the layers, if a corpus listing provided it. It detects changes without reading every scan."""

    @property
    def is_export(self) -> bool:
        """Whether `ingest` has to convert the input to source layers."""
        return self.kind not in _RRD_KINDS

    @property
    def content_key(self) -> str:
        """The identity of the content, as it enters the fingerprint of `ingest`."""
        return f"{self.content_id}:{self.content_digest}" if self.content_digest else self.content_id

    def resolve_content_id(self) -> "Source":
        """Return this source with `content_id` set. An export has it from discovery."""
        if self.is_export:
            return self
        if self.kind == "catalog":
            return self.model_copy(update={"content_id": self._open_catalog_scan().compute_content_id()})
        store = open_uri(self.uri)
        digest = hashlib.sha256()
        for layer, (key, size) in self._find_layer_files(store, SOURCE_LAYERS).items():
            # A Rerun file's footer lists every chunk's id and size. Editing a chunk can preserve both, so this is
            # no substitute for `compute_layer_digest`.
            digest.update(f"{layer}:{size}".encode())
            digest.update(store.read(key, start=max(0, size - _HASHED_TAIL_BYTES)) or b"")
        return self.model_copy(update={"content_id": digest.hexdigest()})

    def compute_layer_digest(self, layers: Sequence[str], download_directory: Path) -> str:
        """Return a hash of the size and CRC-32 of each of `layers` that exists. `fetch_layers` reuses downloads."""
        store = open_uri(self.uri)
        digest = hashlib.sha256()
        for layer, (key, size) in self._find_layer_files(store, layers).items():
            digest.update(f"{layer}:{size}:{compute_file_crc32(store, key, download_directory)};".encode())
        return digest.hexdigest()

    def has_layers(self, optional_layers: Sequence[str]) -> bool:
        """Return whether the scan has any of `optional_layers`."""
        return bool(self._find_layer_files(open_uri(self.uri), optional_layers))

    def get_download_directory(self, scratch_directory: Path) -> Path:
        """Return the directory in which all the stages of one worker cache this source's remote files."""
        return scratch_directory / "source" / self.segment

    def fetch_layers(self, layers: Sequence[str], scratch_directory: Path) -> dict[str, tuple[Path, str]]:
        """Return the local path and the display name of each of `layers` that the scan has."""
        if self.kind == "catalog":
            return dict(self._open_catalog_scan().fetch_layers(layers, scratch_directory))
        store = open_uri(self.uri, scratch_directory)
        layer_files = {}
        for layer, (key, _) in self._find_layer_files(store, layers).items():
            path = store.fetch(key, scratch_directory)
            if path is None:
                raise InputError(f"{store.get_url(key)}: disappeared during the run", "copy it there again")
            layer_files[layer] = (path, store.get_url(key))
        return layer_files

    def get_layer_urls(self) -> dict[str, str]:
        """Return the URL of each layer file, laser layers included, by the layer's stored name."""
        store = open_uri(self.uri)
        keys = (key for key, _ in self._find_layer_files(store, list(STORED_LAYER_NAMES)).values())
        return {key.partition("/")[0].removesuffix(".rrd"): store.get_url(key) for key in keys}

    def get_file_key(self, stored_name: str) -> str:
        return f"{stored_name}/{self.segment}.rrd" if self.kind == "corpus" else f"{stored_name}.rrd"

    def _open_catalog_scan(self) -> Any:
        # Imported by name, like a stage: GPU stages hold a `Source` but do not have Rerun installed.
        return importlib.import_module("splatlabel.common.rrd.catalog").CatalogScan(self.uri, self.segment)

    def _find_layer_files(self, store: ReadableStore, layers: Sequence[str]) -> dict[str, tuple[str, int]]:
        """Return the key and size of each of `layers` that the scan has."""
        candidate_keys = {layer: [self.get_file_key(name) for name in STORED_LAYER_NAMES[layer]] for layer in layers}
        sizes = get_file_sizes(store, [key for keys in candidate_keys.values() for key in keys])
        layer_files = {}
        for layer, keys in candidate_keys.items():
            if key := next((key for key in keys if key in sizes), None):
                layer_files[layer] = (key, sizes[key])
            elif layer not in OPTIONAL_LAYERS:
                raise InputError(f"{store.get_url(keys[0])}: the scan's `{layer}` layer is missing", "copy it there")
        return layer_files
