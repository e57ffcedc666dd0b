"""Resolution of settings. In increasing precedence: the defaults, the preset, the `--config` file, then `--set`."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from splatlabel.common.errors import InputError, reject_credentials
from splatlabel.common.pipeline.stage import RESULT_NEUTRAL_SETTINGS, Preset, Settings
from splatlabel.common.storage import delimited_text
from splatlabel.config.presets import PRESETS
from splatlabel.config.stages import STAGES

Overrides = dict[str, dict[str, Any]]
"""Setting values by stage and key."""


def merge_overrides(*layers: Mapping[str, Mapping[str, Any]]) -> Overrides:
    """Return the union of `layers`, in which later ones take precedence."""
    merged: Overrides = {}
    for layer in layers:
        for stage, values in layer.items():
            merged.setdefault(stage, {}).update(values)
    return merged


def resolve_settings(preset: Preset, overrides: Overrides) -> dict[str, Settings]:
    """Return every stage's settings, by stage name."""
    values = merge_overrides(PRESETS[preset], _validate_overrides(overrides, "the segment's settings"))
    return {name: stage.settings(**values.get(name, {})) for name, stage in STAGES.items()}


def is_result_neutral(stage: str, key: str) -> bool:
    return f"{stage}.{key}" in RESULT_NEUTRAL_SETTINGS


def get_defaults(settings_type: type[Settings]) -> dict[str, Any]:
    return {key: field.default for key, field in settings_type.model_fields.items()}


def is_equivalent(stage: str, recorded: Mapping[str, Any], settings: Settings) -> bool:
    """Return whether `settings` give the same result for `stage` as the `recorded` values did.

    Result-neutral settings are ignored, and a setting that is missing from `recorded` counts as its default.
    """
    previous = {**get_defaults(type(settings)), **recorded}
    current = settings.model_dump()
    return all(value == current.get(key) for key, value in previous.items() if not is_result_neutral(stage, key))


def read_overrides(config: Path | None, assignments: Sequence[str]) -> Overrides:
    """Return the validated values of the TOML file `config` and of the `stage.key=value` `assignments`."""
    assigned: Overrides = {}
    for assignment in assignments:
        reject_credentials(assignment, "a setting")
        name, equals_sign, value = assignment.partition("=")
        stage, dot, key = name.strip().partition(".")
        if not (equals_sign and dot):
            raise InputError(
                f"--set {assignment}: not an assignment", "write it as stage.key=value, such as fit.steps=1000"
            )
        assigned.setdefault(stage, {})[key] = value.strip()
    file_values = _read_toml(config) if config else {}
    for text in _iter_strings(file_values):
        reject_credentials(text, f"a setting in {config}")
    file_overrides = _validate_overrides(file_values, str(config))
    return merge_overrides(file_overrides, _validate_overrides(assigned, "--set"))


def validate_settings[S: Settings](settings_type: type[S], values: Mapping[str, Any], prefix: str) -> S:
    """Return `values` as `settings_type`. In an error message, `prefix` precedes the invalid key."""
    try:
        return settings_type(**values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(
            f"{prefix}{detail['loc'][0]}={detail['input']}: {detail['msg']}", "change the value"
        ) from error


def format_settings_table() -> str:
    """Return every setting as a Markdown table, which is the table of docs/settings.md."""
    lines = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, stage in STAGES.items():
        for key, field in stage.settings.model_fields.items():
            lines.append(f"| `{name}.{key}` | {_format_defaults(name, key, field.default)} | {field.description} |")
    return "\n".join(lines)


def _format_defaults(stage: str, key: str, default: object) -> str:
    """Return the default of a setting, followed by its value in each preset that overrides it."""
    text = str(default).lower() if isinstance(default, bool) else str(default)
    preset_values = [
        f"{preset}: `{overrides[stage][key]}`"
        for preset, overrides in PRESETS.items()
        if key in overrides.get(stage, {})
    ]
    return "; ".join([f"`{text}`" if text else "none", *preset_values])


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(delimited_text.decode_text(path.read_bytes()))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}", "give --config a TOML file") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}", "save it as TOML, with a [table] for each stage") from error


def _iter_strings(value: object) -> Iterator[str]:
    """Yield every key and string value of parsed TOML."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _iter_strings(item)


def _validate_overrides(overrides: Mapping[str, Any], origin: str) -> Overrides:
    """Return `overrides` with each value converted to its setting's type. `origin` names their source in errors."""
    validated = {}
    for stage, values in overrides.items():
        is_empty_table = stage in STAGES and values == {}
        if not is_empty_table:
            names = [f"{stage}.{key}" for key in values] if isinstance(values, dict) and values else [stage]
            _validate_setting_names(names, origin)
        settings = validate_settings(STAGES[stage].settings, values, f"{origin}: {stage}.")
        validated[stage] = settings.model_dump(exclude_unset=True)
    return validated


def _validate_setting_names(names: Sequence[str], origin: str) -> None:
    valid_names = [f"{stage.name}.{key}" for stage in STAGES.values() for key in stage.settings.model_fields]
    for name in names:
        if name not in valid_names:
            matches = difflib.get_close_matches(name, valid_names, n=1)
            remedy = f"did you mean `{matches[0]}`?" if matches else "`splatlabel settings` lists them"
            raise InputError(f"{origin}: there is no setting `{name}`", remedy)
