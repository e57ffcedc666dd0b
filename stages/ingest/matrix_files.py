"""Parsers for the headerless text files of datasets, whose cells are delimited by white space."""

from dataclasses import dataclass

from splatlabel.common.array_types import Float64Array
from splatlabel.common.errors import InputError
from splatlabel.common.storage.delimited_text import decode_text
from splatlabel.stages.ingest.capture import Intrinsics, get_matrix_intrinsics
from splatlabel.stages.ingest.directory import File
from splatlabel.stages.ingest.parsing import MAX_QUOTED_CELL_LENGTH, parse_number
from splatlabel.stages.ingest.poses import parse_matrix_pose


@dataclass(frozen=True)
class TextRow:
    file: File
    line_number: int
    cells: list[str]

    def make_error(self, cause: str) -> InputError:
        return self.file.make_error(f"line {self.line_number}: {cause}")

    def require_cells(self, count: int) -> list[str]:
        if len(self.cells) != count:
            raise self.make_error(f"it has {len(self.cells)} values instead of {count}")
        return self.cells

    def parse_number(self, column: int) -> float:
        cell = self.cells[column]
        try:
            # Microsoft's C library prints infinity and NaN as `-1.#INF` and `1.#QNAN`.
            return float("nan") if "1.#" in cell else parse_number(cell)
        except ValueError as error:
            raise self.make_error(f"{cell[:MAX_QUOTED_CELL_LENGTH]!r} is not a number") from error

    def parse_numbers(self, count: int) -> list[float]:
        self.require_cells(count)
        return [self.parse_number(column) for column in range(count)]


def read_rows(file: File) -> list[TextRow]:
    """Return the lines that are neither empty nor comments. There is at least one."""
    lines = enumerate(map(str.split, file.read(decode_text).splitlines()), 1)
    rows = [TextRow(file, number, cells) for number, cells in lines if cells and not cells[0].startswith("#")]
    if not rows:
        raise file.make_error("it has no rows")
    return rows


def read_pose_matrix(file: File) -> Float64Array:
    """Return the 4x4 or 3x4 camera-to-world matrix in `file`, which has OpenCV camera axes."""
    values = [value for row in _read_matrix_rows(file) for value in row.parse_numbers(4)]
    return parse_matrix_pose(values, file.make_error, is_opengl=False)


def read_intrinsics_matrix(file: File) -> Intrinsics:
    """Return the intrinsics from a 3x3 camera matrix, or from one that is padded to 4x4."""
    rows = _read_matrix_rows(file)
    return get_matrix_intrinsics([value for row in rows[:3] for value in row.parse_numbers(len(rows))[:3]])


def _read_matrix_rows(file: File) -> list[TextRow]:
    rows = read_rows(file)
    if len(rows) not in (3, 4):
        raise file.make_error(f"it has {len(rows)} rows, and the matrix must have 3 or 4")
    return rows
