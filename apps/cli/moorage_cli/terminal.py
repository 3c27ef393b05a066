"""Puts users' text on a terminal as text: single lines, and tables with one line per row."""

import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

NOTHING = "-"


def plain(text: str) -> str:
    """The text on one line, with any control character spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in " ".join(text.split()))


def warn(text: str) -> None:
    print(f"Warning: {plain(text)}", file=sys.stderr)


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Never wraps or cuts a cell, so that the output can go through grep."""
    lines = [[plain(str(cell)) or NOTHING for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        print(indent + "  ".join(cells).rstrip())
