"""Real containers of the CPU images, which `make test-images` builds first."""

import subprocess

import pytest

from tests.support.containers import CONTAINER_ENGINE, get_image_name

# The restrictions of a pod. Without its last option, podman would leave /run and /var/tmp writable.
CONFINEMENT_OPTIONS = ["--read-only", "--tmpfs=/tmp:mode=1777", "--cap-drop=all", "--security-opt=no-new-privileges"]
CONFINEMENT_OPTIONS += ["--read-only-tmpfs=false"] if CONTAINER_ENGINE.endswith("podman") else []


@pytest.fixture
def run_container(s3, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # podman marks an OOM kill with a file in the working directory

    def build_command(stage, *arguments, options=()):
        variables = [f"--env={name}" for name in s3.aws_variables]
        engine_command = [CONTAINER_ENGINE, "run", "--rm", "--pull=never", "--network=host"]
        return [
            *engine_command,
            *CONFINEMENT_OPTIONS,
            *variables,
            *options,
            get_image_name(stage),
            *map(str, arguments),
        ]

    def run_stage(stage, *arguments, options=(), exit_code=0):
        command = build_command(stage, *arguments, options=options)
        result = subprocess.run(command, env=s3.environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == exit_code, result.stdout + result.stderr
        assert s3.secret_key not in result.stdout + result.stderr
        return result

    run_stage.build_command = build_command
    return run_stage
