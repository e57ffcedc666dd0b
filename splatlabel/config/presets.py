"""The settings of each preset."""

from typing import Any

from splatlabel.common.pipeline.stage import Preset
from splatlabel.stages import depth, normals

# The CPU presets also use a smaller fit. No setting depends on the device, so no fingerprint does.
_CPU_FIT_SETTINGS = {"steps": 1500, "image_size": 756, "max_gaussians": 500_000}
PRESETS: dict[Preset, dict[str, dict[str, Any]]] = {
    "quality": {},
    "fast": {
        "depth": {"model": "depth-anything/prompt-depth-anything-vits-hf"},
        "normals": {"model": "Ruicheng/moge-2-vits-normal", "tokens": 1200},
        "fit": _CPU_FIT_SETTINGS,
    },
    "offline": {
        "depth": {"model": depth.GUIDED_MODEL},
        "normals": {"model": normals.NO_MODEL},
        "fit": _CPU_FIT_SETTINGS,
    },
}


def get_default_preset(device: str) -> Preset:
    """Return the preset of a new segment on `device`, which is `cuda` or `cpu`."""
    return "quality" if device == "cuda" else "fast"
