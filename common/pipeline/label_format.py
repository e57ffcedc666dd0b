"""The rate and resolution of the wide labels, which are settings of `render`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from splatlabel.common.pipeline import artifacts


@dataclass(frozen=True)
class LabelFormat:
    frames: Literal["chosen", "all"] = "chosen"
    size: int | None = None
    """Long side in pixels, or None for that of the frames of `select`."""

    @staticmethod
    def from_render_settings(values: Mapping[str, Any]) -> "LabelFormat":
        """`values` may be those of a stored result, which can predate `size`."""
        size = values.get("size", "auto")
        return LabelFormat(values["frames"], None if size == "auto" else size)

    @property
    def table_name(self) -> str:
        """The file of `select` with the photograph, at `size`, and the LiDAR of each labelled wide frame."""
        if self == DEFAULT_LABEL_FORMAT:
            return artifacts.get_image_table_name("wide")
        return artifacts.get_label_input_name(self.frames, self.size)


DEFAULT_LABEL_FORMAT = LabelFormat()
