"""The container engine and the names of the CPU images."""

import os
import shutil
from importlib.metadata import version

CONTAINER_ENGINE = os.environ.get("ENGINE") or ("podman" if shutil.which("podman") else "docker")
TAG = f"{os.environ.get('TAG') or version('splatlabel')}-cpu"


def get_image_name(stage):
    return f"localhost/splatlabel/{stage}:{TAG}"
