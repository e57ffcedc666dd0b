"""A read-only fsspec file system for a dataset on the Hugging Face Hub.

`HfFileSystem` does not retry some requests after HTTP 429, and lists a whole directory to get one file size. Here
every request uses the library's `http_backoff`, which honours the Hub's retry delay.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from http import HTTPStatus
from itertools import batched
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

from fsspec.dircache import DirCache
from fsspec.spec import AbstractFileSystem
from huggingface_hub import HfApi, RepoFile, RepoFolder, hf_hub_url, parse_hf_uri
from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

from splatlabel.common.errors import InputError, TransientError
from splatlabel.common.process_settings import HUB_HEADERS

_PATHS_PER_REQUEST = 100
_PATH_INFO_CACHE = DirCache(listings_expiry_time=3600)
"""`PathInfo` by URL, or None for a missing path. Every stage repeats the queries, and the Hub is rate-limited."""
_ENTRY_TYPES: dict[str, Any] = {"file": RepoFile, "directory": RepoFolder}
_ACCESS_ERROR_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)

type PathInfo = dict[str, Any]


class HubFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Paths are relative to the repository, with a leading `/`."""

    cachable = False

    def __init__(self, uri: str) -> None:
        super().__init__()
        parsed_uri = parse_hf_uri(uri)
        self._api = HfApi(headers=HUB_HEADERS)
        self._repo_id = parsed_uri.id
        self._revision = parsed_uri.revision or "main"
        self.root = f"/{parsed_uri.path_in_repo}".rstrip("/")

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[PathInfo]:
        with self._translate_hub_errors(path):
            entries = self._api.list_repo_tree(self._repo_id, path[1:], revision=self._revision, repo_type="dataset")
            return [self._cache_entry(entry) for entry in entries]

    def prefetch_info(self, paths: Sequence[str]) -> None:
        """Cache the metadata of `paths` with batched requests."""
        url = f"{self._api.endpoint}/api/datasets/{self._repo_id}/paths-info/{quote(self._revision, safe='')}"
        uncached_paths = (path for path in paths if path and self._get_url(path) not in _PATH_INFO_CACHE)
        for batch in batched(uncached_paths, _PATHS_PER_REQUEST):
            with self._translate_hub_errors(batch[0]):
                entries = _send_request("POST", url, data={"paths": [path[1:] for path in batch]}).json()
            existing_paths = {self._cache_entry(_ENTRY_TYPES[entry["type"]](**entry))["name"] for entry in entries}
            _PATH_INFO_CACHE.update({self._get_url(path): None for path in batch if path not in existing_paths})

    def info(self, path: str, **_: Any) -> PathInfo:
        if not path:
            return {"name": "", "type": "directory", "size": 0}
        self.prefetch_info([path])
        path_info: PathInfo | None = _PATH_INFO_CACHE.get(self._get_url(path))
        if path_info is None:
            raise FileNotFoundError(path)
        return path_info

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        path_info = self.info(path)
        byte_range = range(path_info["size"])[start:end]
        with self._translate_hub_errors(path):
            return _download_range(self._get_url(path), byte_range, path_info["version"]) if byte_range else b""

    def get_file(self, rpath: str, lpath: str, **_: Any) -> None:
        size = self.info(rpath)["size"]
        with self._translate_hub_errors(rpath), Path(lpath).open("wb") as file:
            http_get(self._get_url(rpath), file, headers=build_hf_headers(headers=HUB_HEADERS), expected_size=size)

    def _reject_write(self, *_: Any, **__: Any) -> NoReturn:
        cause = f"hf://datasets/{self._repo_id}: Hub datasets are read-only"
        raise InputError(cause, "write to a directory or an s3:// URI")

    pipe_file = put_file = rm_file = _reject_write

    def _get_url(self, path: str) -> str:
        endpoint = self._api.endpoint
        return hf_hub_url(self._repo_id, path[1:], repo_type="dataset", revision=self._revision, endpoint=endpoint)

    def _cache_entry(self, entry: RepoFile | RepoFolder) -> PathInfo:
        path_info: PathInfo = {"name": f"/{entry.path}", "type": "directory", "size": 0}
        if isinstance(entry, RepoFile):
            path_info |= {"type": "file", "size": entry.size, "version": entry.blob_id}
        _PATH_INFO_CACHE[self._get_url(path_info["name"])] = path_info
        return path_info

    @contextmanager
    def _translate_hub_errors(self, path: str) -> Iterator[None]:
        dataset_uri = f"hf://datasets/{self._repo_id}"
        try:
            yield
        except EntryNotFoundError as error:
            raise FileNotFoundError(path) from error
        except OfflineModeIsEnabled as error:
            raise InputError(f"{dataset_uri}: HF_HUB_OFFLINE disables access to the Hub", "unset it") from error
        except HfHubHTTPError as error:
            status = error.response.status_code
            if status not in _ACCESS_ERROR_STATUSES:
                cause = f"{dataset_uri}{path}: the Hub returned HTTP {status}"
                raise TransientError(cause, "try again later, or with fewer workers") from error
            raise InputError(
                f"{dataset_uri}: no such dataset at revision `{self._revision}`, or access denied (HTTP {status})",
                "check the name, and set HF_TOKEN if it is private or gated",
            ) from error


def _send_request(method: Any, url: str, *, headers: dict[str, str] | None = None, **options: Any) -> Any:
    headers = build_hf_headers(headers=HUB_HEADERS | (headers or {}))
    response = http_backoff(method, url, headers=headers, timeout=HF_HUB_DOWNLOAD_TIMEOUT, **options)
    hf_raise_for_status(response)
    return response


@lru_cache(maxsize=16)
def _download_range(url: str, byte_range: range, version: str) -> bytes:
    """Return the bytes in `byte_range`; `version` is only part of the cache key.

    The footers of a scan's layers are read twice: when the scan is prefetched, and when it is processed.
    """
    headers = {"Range": f"bytes={byte_range.start}-{byte_range.stop - 1}"}
    return bytes(_send_request("GET", url, headers=headers).content)
