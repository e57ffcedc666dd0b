"""The depth and normal models. Each is one module in its stage's `models` package, and one entry here."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

PLUGIN_MODEL = "plugin"
IMAGES_MODEL = "images"
_MAX_LAYER_SUFFIX_LENGTH = 64


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    name: str
    """The name of its module."""
    setting_pattern: str
    """Regular expression for the values of the stage's `model` setting that select it. The first match wins."""
    checkpoint_files: tuple[str, ...] = ()
    """The files that it loads from a Hub repository or directory. Empty if it has no weights."""
    layer: str | None = None
    """The published layer with its output. If None, `make_layer_name` derives one from the `model` setting."""


_USER_MODELS = tuple(ModelSpec(name=name, setting_pattern=f"{name}:.+") for name in (PLUGIN_MODEL, IMAGES_MODEL))
_TRANSFORMERS_FILES = ("config.json", "model.safetensors")
_PROCESSOR_FILE = "preprocessor_config.json"

DEPTH_MODELS = (
    ModelSpec(name="guided", setting_pattern="guided", layer="guided_depth"),
    *_USER_MODELS,
    ModelSpec(name="promptda", setting_pattern=".*", checkpoint_files=_TRANSFORMERS_FILES, layer="promptda"),
    # It replaces `promptda` if the checkpoint's configuration names another architecture.
    ModelSpec(name="transformers", setting_pattern=".*", checkpoint_files=(*_TRANSFORMERS_FILES, _PROCESSOR_FILE)),
)
NORMAL_MODELS = (
    ModelSpec(name="none", setting_pattern="none"),
    *_USER_MODELS,
    ModelSpec(name="moge", setting_pattern=".*", checkpoint_files=("model.pt",), layer="moge_normals"),
)
MODELS_BY_STAGE: dict[str, Sequence[ModelSpec]] = {"depth": DEPTH_MODELS, "normals": NORMAL_MODELS}
MODEL_LAYER_PATTERN = "model_(?P<stage>depth|normals)_[a-z0-9_]+"
"""Regular expression for the results of `make_layer_name`."""


def find_model(registry: Sequence[ModelSpec], model_setting: str) -> ModelSpec:
    """Return the entry of `registry` that a `depth.model` or `normals.model` value selects."""
    return next(spec for spec in registry if re.fullmatch(spec.setting_pattern, model_setting, re.DOTALL))


def get_model(registry: Sequence[ModelSpec], name: str) -> ModelSpec:
    """Return the entry of `registry` with this `name`."""
    return {spec.name: spec for spec in registry}[name]


def get_model_location(model_setting: str) -> str:
    """Return the entry point, directory or repository in a `model` setting."""
    return re.sub(f"^({PLUGIN_MODEL}|{IMAGES_MODEL}):", "", model_setting)


def make_layer_name(stage: str, model_setting: str) -> str:
    """Return the layer of a model that has no fixed one, named after the last component of its location."""
    name = PurePath(os.path.normpath(get_model_location(model_setting))).name
    suffix = "_".join(re.findall("[a-z0-9]+", name.lower()))[:_MAX_LAYER_SUFFIX_LENGTH]
    return f"model_{stage}_{suffix or 'unnamed'}"
