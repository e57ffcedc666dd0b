"""Models that an installed package provides through the entry point group `splatlabel.depth` or `.normals`."""

import hashlib
import inspect
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from splatlabel.common.errors import InputError
from splatlabel.common.models.registry import get_model_location


@lru_cache(maxsize=2)  # one for each stage
def create_plugin(stage: str, model_setting: str, device: str) -> Any:
    """Return an instance of the class that `model_setting` names."""
    return _load_class(_find_entry_point(stage, model_setting))(device=device)


def compute_plugin_id(stage: str, model_setting: str) -> str:
    """Return an id that changes with the package's version, the source of the class's module, and its `revision`."""
    entry_point = _find_entry_point(stage, model_setting)
    model_class = _load_class(entry_point)
    digest = hashlib.sha256(Path(inspect.getfile(model_class)).read_bytes())
    digest.update(str(getattr(model_class, "revision", "")).encode())
    package = f"{entry_point.dist.name}=={entry_point.dist.version}" if entry_point.dist else entry_point.module
    return f"{package} sha256:{digest.hexdigest()}"


def _find_entry_point(stage: str, model_setting: str) -> EntryPoint:
    group = f"splatlabel.{stage}"
    name = get_model_location(model_setting)
    installed = entry_points(group=group)
    if name not in installed.names:
        raise InputError(
            f"{stage}.model={model_setting}: the group `{group}` has no entry point `{name}`",
            f"install the package that declares it (installed: {', '.join(sorted(installed.names)) or 'none'})",
        )
    return installed[name]


def _load_class(entry_point: EntryPoint) -> Any:
    try:
        model_class = entry_point.load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"{entry_point.value}: {error}", "correct the entry point, or install its imports") from error
    if not (isinstance(model_class, type) and hasattr(model_class, "predict")):
        raise InputError(f"{entry_point.value}: not a class with a `predict` method", "correct the entry point")
    return model_class
