"""Downloading checkpoints from a mock Hub."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from splatlabel.common.errors import SplatlabelError
from splatlabel.common.models import checkpoints

FIRST_COMMIT = "a" * 40
SECOND_COMMIT = "b" * 40
FILE_NAMES = ("config.json", "model.safetensors")


class _RequestHandler(BaseHTTPRequestHandler):
    """Serves each file with its commit and name as content."""

    def do_HEAD(self):
        *_, revision, name = self.path.split("/")
        commit = self.server.main_commits.pop(0) if revision == "main" else revision
        content = f"{commit} {name}".encode()
        if self.server.status is None:
            return b""  # closes the connection without a response
        self.send_response(self.server.status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        """Disable the access log."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Yield a Hub whose branch `main` moves to the second commit after one request."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _RequestHandler) as server:
        server.status = 200
        server.main_commits = [FIRST_COMMIT, *[SECOND_COMMIT] * 20]
        url = f"http://127.0.0.1:{server.server_port}"
        # The library derives these constants from the environment at import time.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        overrides = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        overrides |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in overrides.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda _: None))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    checkpoints.resolve_checkpoint_files.cache_clear()


@pytest.mark.parametrize(("status", "exit_code"), [(503, 75), (429, 75), (None, 75), (401, 2), (403, 2), (404, 2)])
def test_only_transient_download_errors_request_a_retry(hub, status, exit_code):
    hub.status = status
    with pytest.raises(SplatlabelError, match=r"lab/depth: .* could not be downloaded.*--preset offline") as raised:
        checkpoints.resolve_checkpoint_files("lab/depth", "main", FILE_NAMES)
    assert raised.value.exit_code == exit_code


def test_all_files_are_of_one_commit(hub):
    paths = checkpoints.resolve_checkpoint_files("lab/depth", "main", FILE_NAMES)
    assert [path.parent.name for path in paths] == [FIRST_COMMIT] * 2


def test_pod_downloads_the_submitted_commit_after_an_upload(hub, monkeypatch):
    commits = {("lab/depth", "main"): checkpoints.fetch_commit("lab/depth", "main", "config.json")}
    monkeypatch.setenv(checkpoints.COMMITS_VARIABLE, checkpoints.encode_commits(commits))
    assert checkpoints.compute_checkpoint_id("lab/depth", "main", FILE_NAMES, "") == f"lab/depth@{FIRST_COMMIT}"
    assert checkpoints.compute_checkpoint_id("lab/other", "main", FILE_NAMES, "") == f"lab/other@{SECOND_COMMIT}"
