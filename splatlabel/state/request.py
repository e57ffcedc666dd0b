"""How a new request inherits from a segment's stored request."""

from splatlabel.common.pipeline.records import RunRequest
from splatlabel.common.pipeline.stage import Preset
from splatlabel.common.scan.source import Source
from splatlabel.config.settings import Overrides, merge_overrides


def derive_request(stored: RunRequest, source: Source, preset: Preset | None, overrides: Overrides) -> RunRequest:
    """Return the request for `source` that a command with `preset` and `overrides` makes.

    Without a `preset`, it inherits the preset and overrides of `stored`. Naming a preset discards both.
    """
    inherited_overrides = {} if preset else stored.overrides
    return RunRequest(
        source=source, preset=preset or stored.preset, overrides=merge_overrides(inherited_overrides, overrides)
    )
