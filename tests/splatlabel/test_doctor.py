"""`doctor`, with a mocked GPU, and with loopback servers for the Hub, S3 and Argo."""

import ctypes
import json
import os
import re
import shlex
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

import pytest
import torch

from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.storage.store import Store
from splatlabel.doctor import installation_checks
from splatlabel.doctor.results import DoctorOptions
from splatlabel.doctor.runner import CHECKS, run_check
from splatlabel.workflows.template import TEMPLATE
from tests.support.minio import find_free_port


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path_factory):
    """Hide the developer's cluster, S3 credentials and checkpoint cache."""
    for name in [name for name in os.environ if name.startswith(("ARGO_", "AWS_", "KUBECONFIG"))]:
        monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    for name, value in {"HOME": home, "HF_HOME": home, "HF_HUB_CACHE": home / "hub"}.items():
        monkeypatch.setenv(name, str(value))


class _RecordingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        status, body = self.server.get_response(self.path)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "ETag": f'"{len(body)}"', "X-Repo-Commit": "a" * 40}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        """Suppress the request log, which would mix with the command's output."""


@pytest.fixture
def server():
    """Yield an HTTP server. The test sets its `get_response(path)`, which returns the status and the body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _RecordingHandler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def get_check_output(name, **options):
    """Run the check `name` in this process, and return one line for each result."""
    results = run_check(CHECKS[name], DoctorOptions(**options))
    return "\n".join(f"{result.level} {result.message}" for result in results)


def parse_levels(result):
    return {name: level for level, name, *_ in map(str.split, result.out.splitlines())}


def test_documented_command_passes_without_gpu_and_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    manual = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
    (command,) = re.findall(r"```sh\n(splatlabel doctor.*?)\n```", manual, re.DOTALL)
    result = cli(*shlex.split(command)[1:], "--timeout=300")
    assert result.exit_code == 0, result.out
    expected = {"packages": "ok", "gsplat": "absent", "weights": "warning", "store": "ok", "cluster": "absent"}
    assert list(parse_levels(result)) == list(CHECKS)
    assert expected.items() <= parse_levels(result).items()
    assert "--preset offline" in result.out
    assert list(tmp_path.iterdir()) == []


def test_requested_check_must_pass(cli, tmp_path):
    (tmp_path / "file").touch()
    result = cli("doctor", "store", "cluster", "--out", tmp_path / "file" / "out")
    assert (result.exit_code, parse_levels(result)) == (1, {"store": "FAILED", "cluster": "FAILED"})
    assert str(tmp_path / "file") in result.out
    cli("doctor", "gups").assert_input_error("`gups`", "gpu")
    cli("doctor", "--timeout=nan").assert_input_error("--timeout nan")


def test_unresponsive_server_is_transient_failure(cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        result = cli("doctor", "cluster", f"--server=http://127.0.0.1:{port}", "--timeout=0.5")
    assert result.exit_code == 75
    assert "timed out after 0.5 s" in result.out


def test_reports_import_crash(cli, tmp_path, monkeypatch):
    (tmp_path / "cv2.py").write_text("import os; os._exit(139)")
    monkeypatch.syspath_prepend(tmp_path)
    result = cli("doctor", "packages")
    assert (result.exit_code, "crashed" in result.out) == (1, True)


def test_reports_missing_extra_wrong_version_and_missing_system_library(tmp_path, monkeypatch):
    def get_version(name, get_installed_version=metadata.version):
        if name == "open3d-cpu":
            raise metadata.PackageNotFoundError(name)
        return "0.1" if name == "rerun-sdk" else get_installed_version(name)

    (tmp_path / "native.py").write_text("import ctypes; ctypes.CDLL('libabsent.so.1')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(metadata, "version", get_version)
    monkeypatch.setattr(installation_checks, "_NATIVE_MODULES", ("native", "not_installed"))
    missing, outdated, broken = get_check_output("packages").splitlines()
    assert missing.startswith("absent open3d-cpu is missing, for fuse, evaluate;")
    assert outdated.startswith("warning rerun-sdk has version 0.1; install 'rerun-sdk==")
    assert re.match("FAILED native .*libabsent.so.1.*install-system-packages", broken)


def make_raising_stub(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


@pytest.mark.parametrize(
    ("patches", "expected"),
    [
        ({}, "ok Card with 3 of 8 GB free"),
        ({"ctypes.CDLL": make_raising_stub(OSError())}, "absent no NVIDIA driver"),
        ({"torch.version.cuda": None}, "warning PyTorch .* is a CPU build"),
        ({"torch.cuda.is_available": lambda: False}, "warning .*nvidia-smi"),
        ({"torch.ones": make_raising_stub(RuntimeError("no kernel image"))}, "FAILED .*no kernel image.*--device cpu"),
    ],
)
def test_reports_gpu_state(monkeypatch, patches, expected):
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda _: None)
        patch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
        patch.setattr(torch.version, "cuda", "13.0")
        for name, value in {"is_available": True, "get_device_name": "Card", "mem_get_info": (3e9, 8e9)}.items():
            patch.setattr(torch.cuda, name, lambda value=value: value)
        for name, value in patches.items():
            patch.setattr(name, value)
        output = get_check_output("gpu")
    assert re.match(expected, output)


@pytest.mark.parametrize("condition", [None, "prepare", "compiled", "no toolkit"])
def test_compiles_gsplat_only_with_prepare(monkeypatch, tmp_path, condition):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(installation_checks, "choose_device", lambda _: "cuda")
    monkeypatch.setattr(installation_checks, "_has_cuda_toolkit", lambda: condition != "no toolkit")
    monkeypatch.setattr(
        "splatlabel.common.splat.raster.cuda.require_kernels", make_raising_stub(InputError("kernels were loaded"))
    )
    if condition == "compiled":
        Store(str(tmp_path)).write("gsplat_cuda/gsplat_cuda.so", b"")
    assert get_check_output("gsplat", prepare=condition == "prepare").startswith(
        "FAILED kernels were loaded" if condition else "ok nvcc"
    )


def test_downloads_checkpoints_only_with_prepare(cli, server, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    server.get_response = lambda path: (200, bytes(2_000_000 if "model." in path else 10))
    result = cli("doctor", "weights", "--preset=quality")
    assert (result.exit_code, result.out.count("downloads 2 MB")) == (0, 2)
    assert not [request for request in server.requests if request.startswith("GET") and "/resolve/" in request]
    assert cli("doctor", "weights", "--preset=quality", "--prepare").exit_code == 0
    server.requests.clear()
    assert cli("doctor", "weights", "--preset=quality").out.count("is in the cache") == 2
    assert server.requests == []


def test_checks_local_checkpoints_and_models_without_checkpoint(tmp_path):
    (tmp_path / "model.pt").touch()
    overrides = {stage: {"model": str(tmp_path)} for stage in ("depth", "normals")}
    depth_line, normals_line = get_check_output("weights", preset="fast", overrides=overrides).splitlines()
    assert re.match("warning depth .*config.json is not there", depth_line)
    assert normals_line.startswith("ok normals")
    assert get_check_output("weights", preset="offline").count("no checkpoint is needed") == 2


def test_store_check_leaves_bucket_unchanged(cli, s3, monkeypatch):
    for name, value in s3.aws_variables.items():
        monkeypatch.setenv(name, value)
    assert cli("doctor", "store", "--out=s3://bucket/doctor").exit_code == 0
    assert s3.list_etags("bucket/doctor") == {}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    result = cli("doctor", "store", "--out=s3://bucket/doctor")
    assert (result.exit_code, "that you have access" in result.out, "mistyped" in result.out) == (2, True, False)


def test_reports_failed_read_and_failed_delete(tmp_path, monkeypatch):
    monkeypatch.setattr(Store, "read", lambda *_: b"")
    assert "cannot be read back" in get_check_output("store", out=str(tmp_path))
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setattr(Store, "remove", make_raising_stub(SplatlabelError("refused")))
    assert "deleting failed" in get_check_output("store", out=str(tmp_path))


@pytest.mark.parametrize("access_method", ["server", "kubeconfig"])
def test_cluster_check_is_read_only_and_gives_remedy_per_status(server, tmp_path, monkeypatch, access_method):
    kubeconfig = {
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "namespace": "labelling"}}],
        "clusters": [{"name": "lab", "cluster": {"server": server.url}}],
    }
    (tmp_path / "config").write_text(json.dumps(kubeconfig))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    options = {"server": server.url, "namespace": "labelling"} if access_method == "server" else {}
    template = TEMPLATE.to_dict()
    workflow_list = {"metadata": {}, "items": []}
    server.get_response = lambda path: (200, json.dumps(template if "template" in path else workflow_list).encode())
    assert re.match("ok .*namespace labelling", get_check_output("cluster", **options))
    assert [request.split()[0] for request in server.requests] == ["GET", "GET"]
    for status, remedy in {404: "install Argo and the chart", 403: "submitters"}.items():
        server.get_response = lambda _, status=status: (status, b'{"message": "no"}')
        assert re.match(f"warning .*{remedy}", get_check_output("cluster", **options))
    server.get_response = lambda _: (200, b"<html>")
    assert re.match("warning .*check the", get_check_output("cluster", **options))
    assert "check the address" in get_check_output("cluster", server=f"http://127.0.0.1:{find_free_port()}")
