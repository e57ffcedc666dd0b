"""Tables of formatted cells, which both the terminal and the pages show."""

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def format_text(self) -> str:
        """Return the table with its first column aligned left, and the others right."""
        rows = [self.header, *self.rows]
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ("  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows)
        return "\n".join(line.rstrip() for line in lines)
