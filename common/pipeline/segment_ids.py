"""Validating segment ids, and reading segment lists."""

import re
from pathlib import Path

from splatlabel.common.errors import InputError
from splatlabel.common.storage import delimited_text

_SEGMENT_PATTERN = re.compile(r"\w[\w.\- ()]{0,127}")
_SPREADSHEET_INTEGER_PATTERN = re.compile(r"^(\d+)\.0$")
_TOTAL_LABEL_PATTERN = re.compile(r"((grand |sub)?totals?|sum|count|summe|gesamt(ergebnis)?):?( \d+)?", re.IGNORECASE)
_HEADERS = ("id", "segment", "segment_id", "segments", "rerun_segment_id", "video_id")


def is_valid_segment_id(segment: str) -> bool:
    """Return whether `segment` is safe as a file name, which it becomes: it must contain no path separator."""
    return bool(_SEGMENT_PATTERN.fullmatch(segment))


def validate_segment_id(segment: str) -> str:
    if not is_valid_segment_id(segment):
        raise InputError(f"{segment!r} is not a segment id", "use letters, digits, `.`, `-` and `_`")
    return segment


def read_segment_list(path: Path) -> list[str]:
    """Return the ids in a text or CSV file: the cells under an id header, or else the first column."""
    try:
        rows = _split_rows(delimited_text.decode_text(path.read_bytes()))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{path}: {cause}", "give a text file with one segment id a line") from error
    first_row, column = _find_first_id_cell(rows)
    segment_ids = []
    for line_number, raw_cells in rows[first_row:]:
        cells = [_strip_comment(cell) for cell in raw_cells]
        if column < len(cells) and cells[column] and not _is_total_row(cells):
            try:
                segment_ids.append(validate_segment_id(_SPREADSHEET_INTEGER_PATTERN.sub(r"\1", cells[column])))
            except InputError as error:
                raise InputError(f"{path}: line {line_number}: {error.cause}", error.remedy) from error
    if not segment_ids:
        raise InputError(f"{path}: it names no segment", "write one id a line")
    return segment_ids


def _split_rows(text: str) -> list[delimited_text.NumberedRow]:
    unquoted_lines = re.sub('"[^"]*"', "", text).splitlines()
    delimited_lines = (line for line in unquoted_lines if not _is_comment(line) and re.search("[,;\t]", line))
    delimiter = delimited_text.detect_delimiter(next(delimited_lines, ""), "\t;,")
    return delimited_text.split_rows(text.splitlines(), delimiter)


def _strip_comment(cell: str) -> str:
    """A comment ends with its cell, because a note such as `#1` can precede the id."""
    return cell.partition("#")[0].strip(' "')


def _find_first_id_cell(rows: list[delimited_text.NumberedRow]) -> tuple[int, int]:
    """Return the row and column of the cell below the id header, or (0, 0) if there is no header."""
    for row_index, (_, cells) in enumerate(rows):
        for column, cell in enumerate(cells):
            if _strip_comment(cell).lower().replace(" ", "_") in _HEADERS and not _is_comment(cells[0]):
                return row_index + 1, column
    return 0, 0


def _is_total_row(cells: list[str]) -> bool:
    return bool(_TOTAL_LABEL_PATTERN.fullmatch(next(filter(None, cells))))


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")
