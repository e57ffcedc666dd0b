"""A MinIO server, for tests against a real S3 implementation."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import s3fs


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, description, timeout_s=120):
    """Poll `condition` and return its first truthy value. It backs off, since many conditions start a process."""
    start_s = time.monotonic()
    while not (value := condition()):
        elapsed_s = time.monotonic() - start_s
        assert elapsed_s < timeout_s, f"timed out waiting for {description}"
        time.sleep(min(0.1 + elapsed_s / 5, 3))
    return value


def is_listening(host, port):
    with socket.socket() as connection:
        return connection.connect_ex((host, port)) == 0


@dataclass(frozen=True)
class MinioServer:
    client: s3fs.S3FileSystem
    aws_variables: dict
    """Environment variables that direct a command to this server only."""

    @property
    def environment(self):
        return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | self.aws_variables

    @property
    def secret_key(self):
        return self.aws_variables["AWS_SECRET_ACCESS_KEY"]

    def run_cli(self, *arguments, **variables):
        command = [sys.executable, "-m", "splatlabel", *map(str, arguments)]
        return subprocess.run(command, env=self.environment | variables, capture_output=True, text=True, timeout=600)

    def upload(self, directory, key):
        self.client.put(f"{directory}/", key, recursive=True)

    def download(self, key, directory):
        self.client.get(f"{key}/", f"{directory}/", recursive=True)
        return directory

    def list_etags(self, key):
        return {name: entry["ETag"] for name, entry in self.client.find(key, detail=True).items()}


@contextmanager
def start_minio(directory, host="127.0.0.1"):
    """Yield a running server with one empty bucket, `bucket`."""
    assert shutil.which("minio"), "minio is not on PATH; `make test` installs it"
    port = find_free_port()
    secret = secrets.token_hex(12)
    endpoint = f"http://{host}:{port}"
    aws_variables = {
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
    }
    server_variables = {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": secret,
    }
    command = [
        "minio",
        "server",
        directory / "data",
        f"--address={host}:{port}",
        f"--certs-dir={directory}/certs",
        "--quiet",
    ]
    with subprocess.Popen(
        command, env=os.environ | server_variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_until(lambda: is_listening(host, port), "MinIO")
            client = s3fs.S3FileSystem(key="tester", secret=secret, endpoint_url=endpoint, use_listings_cache=False)
            client.mkdir("bucket")
            yield MinioServer(client, aws_variables)
        finally:
            server.kill()
