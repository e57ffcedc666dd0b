"""The check that the models' checkpoints are available. It downloads them only with `--prepare`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from splatlabel.common.device import choose_device
from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.models import precomputed_files, registry
from splatlabel.common.models.checkpoints import is_local_checkpoint, make_checkpoint_error, resolve_checkpoint_files
from splatlabel.common.models.plugins import compute_plugin_id
from splatlabel.common.models.selection import select_model
from splatlabel.common.models.settings import ModelSettings
from splatlabel.config.presets import get_default_preset
from splatlabel.config.settings import resolve_settings
from splatlabel.doctor.results import CheckResult, DoctorOptions


def check_weights(options: DoctorOptions) -> Iterator[CheckResult]:
    preset = options.preset or get_default_preset(choose_device("auto"))
    settings_by_stage: dict[str, Any] = resolve_settings(preset, options.overrides)
    for stage in registry.MODELS_BY_STAGE:
        settings = settings_by_stage[stage]
        subject = f"{stage} with preset `{preset}`"
        try:
            status = _describe_model(stage, settings, download=options.prepare)
        except SplatlabelError as error:
            yield CheckResult("warning", f"{subject}: {error}", error.exit_code)
        else:
            yield CheckResult("ok", f"{subject}: {status}")


def _describe_model(stage: str, settings: ModelSettings, *, download: bool) -> str:
    spec = registry.find_model(registry.MODELS_BY_STAGE[stage], settings.model)
    if spec.name == registry.PLUGIN_MODEL:
        return f"{settings.model} is from {compute_plugin_id(stage, settings.model)}"
    if spec.name == registry.IMAGES_MODEL:
        return _describe_images(settings.model)
    if download or is_local_checkpoint(settings.model):
        spec = select_model(stage, settings)
    return _describe_checkpoint(settings.model, settings.revision, spec.checkpoint_files, download=download)


def _describe_images(model: str) -> str:
    root = precomputed_files.get_root_directory(model)
    directories = [root, *filter(Path.is_dir, root.iterdir())] if root.is_dir() else []
    if not (file_count := sum(len(precomputed_files.list_image_files(directory)) for directory in directories)):
        raise InputError(f"{root}: not a directory with .png or .npy files", "check the path")
    return f"{root} has {file_count} images"


def _describe_checkpoint(model: str, revision: str, file_names: tuple[str, ...], *, download: bool) -> str:
    """Return where the checkpoint of `model` is. Raise `SplatlabelError` if it is unavailable."""
    if not file_names:
        return "no checkpoint is needed"
    if download or is_local_checkpoint(model):
        return f"{model} is in {resolve_checkpoint_files(model, revision, file_names)[-1].parent}"
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        uncached_urls = [
            hf_hub_url(model, name, revision=revision)
            for name in file_names
            if not isinstance(try_to_load_from_cache(model, name, revision=revision), str)
        ]
        download_bytes = sum(get_hf_file_metadata(url).size or 0 for url in uncached_urls)
    except Exception as error:  # the Hub client also raises the exceptions of its HTTP library
        cause = f"not in the cache, and not available from the Hub ({type(error).__name__})"
        raise make_checkpoint_error(model, cause) from error
    if not uncached_urls:
        return f"{model} is in the cache"
    return f"{model} is on the Hub, and its first use downloads {download_bytes / 1e6:,.0f} MB; --prepare does that now"
