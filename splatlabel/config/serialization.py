"""Serialisation of a recipe (a preset and its overrides) as a hash and as command-line text."""

import json
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

from splatlabel.common.credentials import redact_credentials
from splatlabel.common.pipeline.records import hash_json
from splatlabel.common.pipeline.stage import Preset, Settings
from splatlabel.config.presets import PRESETS
from splatlabel.config.settings import Overrides, get_defaults, is_result_neutral, read_overrides, resolve_settings
from splatlabel.config.stages import STAGES

# Stored outcomes hold only the recipe's hash, so its input is part of format version 1. These two tables describe
# that input and must never change, not even when a setting is added or its default changes.
_FORMAT_1_KEYS = {
    "ingest": "crf check_geometry",
    "select": "label_size window_s min_sharpness min_relative_sharpness min_texture min_frames hold_out_every_s "
    "check_geometry",
    "depth": "model revision network_size batch_size precision compile check_against_lidar",
    "normals": "model revision tokens batch_size precision compile check_against_lidar",
    "fuse": "voxel_m max_volume_mb refine_poses sweep weigh flatten close_openings",
    "fit": "steps max_passes image_size max_gaussians max_memory_gb colour_weight depth_weight slack prior_weight "
    "prior_gate_degrees consistency_weight flatness_weight needle_weight seed",
    "render": "frames",
    "evaluate": "max_frames max_disagreement",
    "publish": "catalog dataset",
}
_FORMAT_1_NEUTRAL_DEFAULTS = {"batch_size": 8, "compile": False}


def compute_recipe_hash(preset: Preset, overrides: Overrides, stored_overrides: Overrides) -> str:
    """Return the hash of every stage's version and settings, for comparison with `Outcome.recipe`.

    The result-neutral values are taken from `stored_overrides`, those of the outcome's request, so the comparison
    does not depend on their values in `overrides`, or on their current defaults.
    """
    return _compute_cached_recipe_hash(preset, json.dumps(overrides), json.dumps(stored_overrides))


@cache  # thousands of segments share a few recipes
def _compute_cached_recipe_hash(preset: Preset, overrides_json: str, stored_overrides_json: str) -> str:
    settings = resolve_settings(preset, json.loads(overrides_json))
    stored_overrides = json.loads(stored_overrides_json)
    return hash_json(
        {
            name: [stage.version, _get_hashed_values(name, settings[name], stored_overrides.get(name, {}))]
            for name, stage in STAGES.items()
        }
    )


def _get_hashed_values(stage: str, settings: Settings, stored_values: dict[str, Any]) -> dict[str, Any]:
    """Return the values to hash. A setting newer than the format is omitted unless it changes the result."""
    original_keys = _FORMAT_1_KEYS.get(stage, "").split()
    defaults = get_defaults(type(settings))
    hashed_values = {}
    for key, value in settings.model_dump().items():
        if not is_result_neutral(stage, key):
            if key in original_keys or value != defaults[key]:
                hashed_values[key] = value
        elif key in original_keys:
            hashed_values[key] = stored_values.get(key, _FORMAT_1_NEUTRAL_DEFAULTS[key])
    return hashed_values


def format_assignments(overrides: Overrides) -> list[str]:
    """Return `overrides` as values of `--set`. A secret, which only version 0.1.0 could store, is masked."""
    assignments = (f"{stage}.{key}={value}" for stage, values in overrides.items() for key, value in values.items())
    return list(map(redact_credentials, assignments))


def encode_recipe(preset: Preset | None, overrides: Overrides) -> str:
    """Return the value of `--recipe`, percent-encoded so that neither Argo nor Kubernetes expands any of it."""
    parts = [*([preset] if preset else []), *format_assignments(overrides)]
    return "&".join(quote(part, safe="=/") for part in parts)


def decode_recipe(text: str) -> tuple[Preset | None, Overrides]:
    """Return the preset and overrides that `encode_recipe` encoded as `text`."""
    parts = [unquote(part) for part in text.split("&") if part]
    preset = next((preset for preset in PRESETS if preset in parts), None)
    return preset, read_overrides(None, [part for part in parts if part != preset])
