"""The store on a real S3 server."""

import json

import pytest

from tests.support.minio import find_free_port
from tests.support.runs import TINY_OPTIONS


def test_s3_run_matches_local_run_and_resumes(s3, tiny_output):
    client = s3.client
    segment = tiny_output.segment
    command = [
        "run",
        "s3://bucket/scans",
        "--out",
        "s3://bucket/out",
        "--preset=offline",
        "--device=cpu",
        *TINY_OPTIONS,
    ]
    first_run = s3.run_cli(*command)
    assert first_run.returncode == 0, first_run.stderr
    manifest = json.loads(client.cat_file(f"bucket/out/segments/{segment}/render.json"))
    local_content = tiny_output.get_file_path("render", "wide.parquet").read_bytes()
    assert client.cat_file(f"bucket/out/{manifest['files']['wide.parquet']['key']}") == local_content
    assert {path.split("/")[-2] for path in client.find("bucket/out/layers")} == set(tiny_output.layer_paths)

    initial_listing = client.find("bucket", detail=True)
    assert "up to date" in s3.run_cli(*command).stderr
    assert client.find("bucket", detail=True) == initial_listing

    stage_run = s3.run_cli("stage", "fit", f"--segment={segment}", "--out=s3://bucket/out", "--set=fit.seed=1")
    assert stage_run.returncode == 0, stage_run.stderr
    assert len(client.find(f"bucket/out/work/{segment}/fit")) == len(tiny_output.read_record("fit")["files"])
    for key in client.find("bucket/out/segments"):
        assert s3.secret_key.encode() not in client.cat_file(key)


@pytest.mark.parametrize("fault", ["wrong secret", "no bucket", "server down"])
def test_storage_faults_map_to_exit_codes(s3, corpus, fault):
    environment = {}
    output_uri = "s3://absent/out" if fault == "no bucket" else "s3://bucket/faults"
    if fault == "wrong secret":
        environment["AWS_SECRET_ACCESS_KEY"] = "not-the-secret"
    if fault == "server down":
        environment |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{find_free_port()}", "AWS_MAX_ATTEMPTS": "1"}
    result = s3.run_cli("run", str(corpus), "--out", output_uri, "--preset=offline", **environment)
    assert result.returncode == (75 if fault == "server down" else 2), result.stderr
    assert f"error: {output_uri}" in result.stderr
    assert "Traceback" not in result.stderr
