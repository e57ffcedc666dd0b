"""Parsers for the JSON and CSV files of exports. Only named fields are read, since others can hold a GPS position."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from splatlabel.common.errors import InputError
from splatlabel.common.storage.delimited_text import decode_text, detect_delimiter, parse_delimited_table, split_cells
from splatlabel.stages.ingest.directory import File

POSE_COLUMNS = ("x", "y", "z", "qx", "qy", "qz", "qw")
INTRINSICS_COLUMNS = ("fx", "fy", "cx", "cy")
_GROUPED_NUMBER_PATTERN = re.compile(r"[+-]?\d{1,3}(?:([,. \xa0])\d{3})(?:\1\d{3})*(?!\1)[.,]\d+")
"""Matches 402,897.25 or 402.897,25, and captures the thousands separator."""
MAX_QUOTED_CELL_LENGTH = 40


def read_json[M: BaseModel](file: File, model: type[M]) -> M:
    def parse_json(content: bytes) -> M:
        try:
            return model.model_validate(json.loads(decode_text(content)))
        except ValidationError as error:
            first_error = error.errors()[0]
            field_path = ".".join(map(str, first_error["loc"])) or "its content"
            raise ValueError(f"{field_path}: {first_error['msg']}") from error
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"it is truncated, or not JSON ({error})") from error

    return file.read(parse_json)


def parse_number(cell: str) -> float:
    """Parse a number with a decimal point or comma. Thousands separators are recognised only with a decimal mark."""
    if match := _GROUPED_NUMBER_PATTERN.fullmatch(cell):
        cell = cell.replace(match[1], "")
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


@dataclass(frozen=True)
class CsvRow:
    file: File
    line_number: int
    cells: dict[str, str]

    def make_error(self, cause: str) -> InputError:
        return self.file.make_error(f"line {self.line_number}: {cause}")

    def has_values(self, columns: Sequence[str]) -> bool:
        return all(self.cells.get(column) for column in columns)

    def parse_numbers(self, *columns: str) -> list[float]:
        values = []
        for column in columns:
            cell = self.cells.get(column, "")
            try:
                values.append(parse_number(cell))
            except ValueError as error:
                raise self.make_error(f"`{column}` is {cell[:MAX_QUOTED_CELL_LENGTH]!r}, not a number") from error
        return values


def read_table(file: File, required_columns: Sequence[str]) -> list[CsvRow]:
    """Return the rows below the header that has `required_columns`. A truncated last row has no cells."""
    columns, rows = file.read(lambda content: parse_delimited_table(decode_text(content), required_columns[-1:]))
    if missing := [column for column in required_columns if column not in columns]:
        raise file.make_error(f"it has no column `{missing[0]}` (required: {', '.join(required_columns)})")
    if duplicates := [column for column in required_columns if columns.count(column) > 1]:
        raise file.make_error(f"it has two columns `{duplicates[0]}`")
    if not rows:
        raise file.make_error("it has no rows")
    if len(rows) > 1:
        (_, previous_cells), (_, last_cells) = rows[-2:]
        if len(last_cells) < len(previous_cells):
            last_cells.clear()  # its last number may have lost digits
    return [CsvRow(file, line_number, dict(zip(columns, cells, strict=False))) for line_number, cells in rows]


def read_matrix(file: File) -> list[float]:
    """Return the nine row-major values of a 3x3 matrix with any delimiter."""

    def parse_matrix(content: bytes) -> list[float]:
        values: list[float] = []
        for line in decode_text(content).splitlines():
            cells = [cell for cell in split_cells(line, detect_delimiter(line, ";\t|, ")) if cell]
            if len(cells) == 3 and re.fullmatch(r"[\d.,eE+-]+", "".join(cells)):
                values += map(parse_number, cells)
        if len(values) != 9:
            raise ValueError("it is not three rows of three numbers")
        return values

    return file.read(parse_matrix)
