"""Reads a CSV table as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import islice

from moorage.manifests.parsing.fields import Field, error_at, quoted
from moorage.model.errors import Reason
from moorage.model.fleet import GPU

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
# A spreadsheet may write 8 as 8.0, 8,00 or 8.0E+00. Three decimals could be thousands, so they are refused.
_NUMBER = re.compile(r"-?[0-9]{1,30}([.,][0-9]{1,2}|([.,][0-9]{1,30})?[eE][+-]?[0-9]{1,2})?")


def _records(text: str, separator: str, file: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its first line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise error_at(file, line, f"broken CSV: {error}. Check the quotes from this line on.") from None


def _plain(title: str) -> str:
    return re.sub(r"[\s_-]", "", title).casefold()


def _header(text: str, file: str, required_by: Callable[[list[str]], Sequence[str]]) -> tuple[str, int, list[str]]:
    """The separator, line and titles of the first row that names every required column."""
    candidates = [
        (separator, line, cells)
        for separator in _SEPARATORS
        for line, cells in islice(_records(text, separator, file, strict=False), _HEADER_WITHIN)
    ]

    def missing(cells: list[str]) -> list[str]:
        titles = set(map(_plain, cells))
        return [column for column in required_by(cells) if _plain(column) not in titles]

    best = min(candidates, key=lambda each: (len(missing(each[2])), each[1]), default=(",", 1, []))
    if absent := missing(best[2]):
        required = required_by(best[2])
        what = "there is no header" if len(absent) == len(required) else f"the header lacks {', '.join(absent)}"
        raise error_at(file, best[1], f"{what}. The table needs the columns {','.join(required)}.")
    return best


def _row(columns: list[str], cells: list[str], file: str, line: int) -> Field:
    for place, cell in enumerate(cells):
        if cell and not (place < len(columns) and columns[place]):
            advice = "Give the column a title, or quote a value that holds the separator."
            raise error_at(file, line, f"{quoted(cell)} is in column {place + 1}, which has no title. {advice}")
    values = {column: cell for column, cell in zip(columns, cells, strict=False) if cell}
    return Field(values, lambda _: f"{file}:{line}")


def read_table(
    data: bytes,
    file: str,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    may_be_empty: bool = False,
    required_by: Callable[[list[str]], Sequence[str]] | None = None,
) -> Iterator[Field]:
    """Each row as a mapping from column to text, less its empty cells. Other columns keep their titles as written.

    `required_by` gives the required columns, where those depend on a header's titles.
    """
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise error_at(file, line, 'the file is not UTF-8 text. Save it as "CSV UTF-8".') from None
    separator, header_line, titles = _header(text, file, required_by or (lambda _: required))
    known = {_plain(column): column for column in (*required, *optional)}
    columns = [known.get(_plain(title), title) for title in titles]
    seen = set()
    for column in filter(None, columns):
        if column in seen:
            raise error_at(file, header_line, f"the column {quoted(column)} is there twice. Keep one.")
        seen.add(column)
    empty = True
    for line, cells in _records(text, separator, file, strict=True):
        # Tables that were joined end to end repeat their header.
        if line > header_line and cells != titles:
            empty = False
            yield _row(columns, cells, file, line)
    if empty and not may_be_empty:
        raise error_at(file, header_line, "the table has no rows below its header.")


def whole_number(cell: Field, limit: int) -> int:
    exact = Decimal(cell.value.replace(",", ".")) if _NUMBER.fullmatch(cell.required().text()) else None
    # 1.2E+5 may have been rounded from any of many numbers.
    if exact is None or exact != int(exact) or int(exact.as_tuple().exponent) > 0:
        raise cell.error(f"{quoted(cell.value)} is not a whole number. Write digits only.")
    number = int(exact)
    if number < 0:
        raise cell.error(f"{number} is negative. Give 0 or more.")
    if number > limit:
        raise cell.error(f"{number:,} is above the limit of {limit:,}.", Reason.LIMIT_EXCEEDED)
    return number


def accelerator_in(row: Field) -> str:
    """The resource that a row's GPUs are. Names of resources are in lower case."""
    resource = row["resource"].text(GPU).lower()
    if "/" not in resource:
        raise row["resource"].error(f"{quoted(resource)} is no accelerator's resource. Write it like amd.com/gpu.")
    return resource
