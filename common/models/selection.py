"""The model that a stage's settings select, and the id of its weights."""

import json
from contextlib import suppress

from splatlabel.common.errors import InputError
from splatlabel.common.models import checkpoints, registry
from splatlabel.common.models.plugins import compute_plugin_id
from splatlabel.common.models.precomputed_files import compute_images_id
from splatlabel.common.models.registry import ModelSpec
from splatlabel.common.models.settings import ModelSettings

_PROMPTDA_MODEL_TYPE = "prompt_depth_anything"


def select_model(stage: str, settings: ModelSettings) -> ModelSpec:
    """Return the registry entry for `settings`. For a depth checkpoint, this reads or downloads its `config.json`."""
    models = registry.MODELS_BY_STAGE[stage]
    spec = registry.find_model(models, settings.model)
    if spec.name == "promptda":
        with suppress(InputError, OSError, ValueError, LookupError, TypeError):  # the loader reports these
            path = checkpoints.resolve_checkpoint_files(settings.model, settings.revision, spec.checkpoint_files)[0]
            if json.loads(path.read_bytes())["model_type"] != _PROMPTDA_MODEL_TYPE:
                return registry.get_model(models, "transformers")
    return spec


def compute_model_revision(stage: str, settings: ModelSettings, recorded_revision: str, segment: str) -> str:
    """Return the id of the checkpoint, plugin or images that `settings` select, or else the model's name."""
    spec = registry.find_model(registry.MODELS_BY_STAGE[stage], settings.model)
    if spec.name == registry.PLUGIN_MODEL:
        return compute_plugin_id(stage, settings.model)
    if spec.name == registry.IMAGES_MODEL:
        return compute_images_id(settings.model, segment, recorded_revision)
    if not spec.checkpoint_files:
        return spec.name
    if checkpoints.is_local_checkpoint(settings.model):  # the id of a Hub checkpoint does not depend on its files
        spec = select_model(stage, settings)
    return checkpoints.compute_checkpoint_id(
        settings.model, settings.revision, spec.checkpoint_files, recorded_revision
    )
