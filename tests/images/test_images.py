"""Each image in a container of its own, against MinIO."""

import hashlib
import json
import shlex
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from splatlabel.config.stages import STAGES
from tests.support.containers import CONTAINER_ENGINE, get_image_name
from tests.support.layer_comparison import assert_close_labels
from tests.support.minio import wait_until
from tests.support.runs import QUICK_OPTIONS, SMALL_OPTIONS, TINY_OPTIONS, PipelineOutput

STAGES_BY_LIBRARY = {
    "rerun": {"ingest", "select", "evaluate", "publish"},
    "open3d": {"fuse", "evaluate"},
    "torch": {"depth", "normals", "fit", "render", "evaluate"},
    "transformers": {"depth"},
    "gsplat": {"fit", "render"},
    "hera": set(),
    "pytest": set(),
}
"""The only stages whose images may hold each library."""


def inspect_image(stage):
    return json.loads(subprocess.check_output([CONTAINER_ENGINE, "image", "inspect", get_image_name(stage)]))[0]


@pytest.mark.parametrize("stage", STAGES)
def test_an_image_has_only_its_dependencies_and_is_not_root(run_container, stage):
    script = (
        f"import os, importlib.util as u; print(os.getuid(), *(n for n in {list(STAGES_BY_LIBRARY)} if u.find_spec(n)))"
    )
    uid, *libraries = run_container(stage, "-c", script, options=["--entrypoint=python"]).stdout.split()
    assert (uid, set(libraries)) == ("10001", {name for name, stages in STAGES_BY_LIBRARY.items() if stage in stages})
    assert inspect_image(stage)["Config"]["Entrypoint"] == ["python", "-m", f"splatlabel.stages.{stage}"]


def test_the_images_share_their_base_layers():
    layers = {stage: set(inspect_image(stage)["RootFS"]["Layers"]) for stage in STAGES}
    common = set.intersection(*layers.values())
    assert len(common) >= 5
    assert common < layers["ingest"] & layers["select"] & layers["publish"]
    assert common < layers["depth"] & layers["normals"] & layers["fit"] < layers["fit"] & layers["render"]


def test_containers_label_a_corpus_scan_as_a_local_run_does(run_container, s3, labelled_output, tmp_path):
    source_etags = s3.list_etags("bucket/scans")
    out = "--out=s3://bucket/chain"
    run_container("select", "s3://bucket/scans", out, "--preset=offline", *SMALL_OPTIONS)
    for stage in list(STAGES)[2:]:
        run_container(stage, out, f"--segment={labelled_output.segment}")
    output = PipelineOutput(s3.download("bucket/chain", tmp_path), labelled_output.segment)
    assert output.read_record("outcome")["status"] == "labelled"
    assert_close_labels(output, labelled_output)
    assert s3.list_etags("bucket/scans") == source_etags


def test_containers_ingest_an_export_as_a_local_run_does(
    run_container, s3, scannerapp_export, scannerapp_output, tmp_path
):
    s3.upload(scannerapp_export, "bucket/my exports/All_Data")
    run_container("ingest", "s3://bucket/my exports/All_Data", "--out=s3://bucket/export", *QUICK_OPTIONS)
    run_container("select", "--out=s3://bucket/export", f"--segment={scannerapp_output.segment}")
    output = PipelineOutput(s3.download("bucket/export", tmp_path), scannerapp_output.segment)
    assert output.layer_paths.keys() == scannerapp_output.read_record("ingest")["files"].keys()
    assert output.read_record("select")["facts"] == scannerapp_output.read_record("select")["facts"]


@pytest.fixture
def stored_segment_options(s3, tiny_output, request):
    """Return the options that name a finished segment in the bucket."""
    key = f"bucket/{hashlib.sha256(request.node.name.encode()).hexdigest()[:8]}"
    s3.upload(tiny_output.root, key)
    return [f"--out=s3://{key}", f"--segment={tiny_output.segment}"]


def get_status(s3, stored_segment_options):
    return json.loads(s3.run_cli("status", stored_segment_options[0].removeprefix("--out="), "--json").stdout)


@pytest.fixture
def hub(weights_directory):
    """Serve the random weights as the Hugging Face Hub would, and count the downloads."""
    downloads = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, model, _, _, name = self.path.split("/")
            content = (weights_directory / model / name).read_bytes()
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            downloads[self.path] += 1
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloads
        server.shutdown()


def test_the_networks_run_and_containers_share_one_download(run_container, hub, tiny_output, tmp_path):
    endpoint, downloads = hub
    segment_options = ["--out=s3://bucket/networks", f"--segment={tiny_output.segment}"]
    tmp_path.chmod(0o777)
    cache = [f"--volume={tmp_path}:/weights", "--env=HF_HUB_CACHE=/weights", f"--env=HF_ENDPOINT={endpoint}"]
    settings = ["depth.model=test/promptda", "depth.network_size=56", "normals.model=test/moge", "normals.tokens=16"]
    settings += ["depth.check_against_lidar=false", "normals.check_against_lidar=false"]
    run_container(
        "select",
        "s3://bucket/scans",
        *segment_options,
        "--preset=fast",
        *TINY_OPTIONS,
        *(f"--set={setting}" for setting in settings),
    )
    for stage in ("depth", "normals") * 2:
        assert f"  {stage} " in run_container(stage, *segment_options, "--force", options=cache).stderr
    assert list(downloads.values()) == [1, 1, 1]


def test_a_container_that_is_to_use_a_gpu_never_uses_the_cpu(run_container, stored_segment_options):
    for arguments, options in (["--device=cuda"], []), ([], ["--env=SPLATLABEL_DEVICE=cuda"]):
        assert (
            "sees no GPU"
            in run_container("fit", *stored_segment_options, *arguments, options=options, exit_code=2).stderr
        )


def test_a_container_stops_on_sigterm(run_container, s3, stored_segment_options):
    command = run_container.build_command(
        "fit", *stored_segment_options, "--set=fit.steps=100000", "--set=fit.max_passes=100000"
    )
    with subprocess.Popen(command, env=s3.environment) as process:
        try:
            wait_until(lambda: get_status(s3, stored_segment_options)["stages"]["fit"]["running"], "the fit to start")
        finally:
            process.terminate()
        assert process.wait(60) == 143
    assert get_status(s3, stored_segment_options)["stages"]["fit"]["running"] == 0


def test_after_an_oom_kill_the_command_that_status_prints_finishes_the_stage(run_container, s3, stored_segment_options):
    pod_options = [
        stored_segment_options[0],
        stored_segment_options[1].replace("--segment", "--batch"),
        "--recipe=fuse.voxel_m=0.05",
    ]
    run_container("fuse", *pod_options, options=["--memory=150m", "--memory-swap=150m"], exit_code=137)
    run_container("evaluate", *pod_options, exit_code=2)
    (failure,) = get_status(s3, stored_segment_options)["failures"]
    docker, run, *words = shlex.split(failure["rerun"]["container"])
    assert (failure["stage"], docker) == ("fuse", "docker")
    words = [get_image_name("fuse") if word.startswith("localhost/") else word for word in words]
    subprocess.run([CONTAINER_ENGINE, run, "--network=host", *words], env=s3.environment, check=True)
    after = get_status(s3, stored_segment_options)
    assert (after["failures"], after["stages"]["fuse"]["done"]) == ([], 1)
