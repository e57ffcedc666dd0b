"""Encoding and delimiter detection for text files from Windows, spreadsheets or text editors."""

import csv
import re
from collections.abc import Collection

from charset_normalizer import from_bytes

type NumberedRow = tuple[int, list[str]]
"""A 1-based line number and the cells of that line."""


def decode_text(content: bytes) -> str:
    best_match = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if best_match is None:
        raise ValueError("not UTF-8, UTF-16 or Windows-1252 text")
    return str(best_match)


def parse_delimited_table(text: str, header_names: Collection[str]) -> tuple[list[str], list[NumberedRow]]:
    """Return the lower-case column names and the data rows, or two empty lists if `text` has no header.

    The header is the first line that contains one of `header_names`. The delimiter is detected from it, because
    decimal commas make data rows ambiguous.
    """
    lines = text.splitlines()
    for line_number, line in enumerate(lines, 1):
        header = line.lstrip("# ")
        if set(re.split(r'[\s,;|"]+', header.lower())).isdisjoint(header_names):
            continue
        delimiter = detect_delimiter(header, ",;\t| ")
        column_names = [name.lower() for name in split_cells(header, delimiter)]
        if not set(column_names).isdisjoint(header_names):
            rows = split_rows(lines[line_number:], delimiter, line_number + 1)
            return column_names, [(number, row) for number, row in rows if any(row) and not row[0].startswith("#")]
    return [], []


def detect_delimiter(line: str, candidates: str) -> str:
    """Return the first character of `candidates` that occurs in `line`, or a comma."""
    return next((delimiter for delimiter in candidates if delimiter in line), ",")


def split_rows(lines: list[str], delimiter: str, first_line_number: int = 1) -> list[NumberedRow]:
    """Return the rows of `lines`. A quoted cell can span several of them."""
    # The additional empty line is a row of its own, unless an unclosed quote has consumed it.
    reader = csv.reader((f"{line}\n" for line in [*lines, ""]), delimiter=delimiter, skipinitialspace=True)
    rows: list[NumberedRow] = []
    line_number = first_line_number
    try:
        for cells in reader:
            rows.append((line_number, [cell.strip() for cell in cells]))
            line_number = first_line_number + reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {line_number}: not a delimited table ({error})") from error
    last_line_number, last_cells = rows.pop()
    if last_cells and last_line_number < first_line_number + len(lines) - 1:
        raise ValueError(f"line {last_line_number}: a quotation mark is not closed")
    return [*rows, (last_line_number, last_cells)] if last_cells else rows


def split_cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise ValueError(f"not a delimited table ({error})") from error
