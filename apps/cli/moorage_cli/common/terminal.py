"""Puts users' text on a terminal as text: single lines, and tables with one line per row."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

NOTHING = "-"
_LABEL_WIDTH = 12


def plain(text: str) -> str:
    """The text on one line, with any control character spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in " ".join(text.split()))


def warn(text: str) -> None:
    print(f"Warning: {plain(text)}", file=sys.stderr)


def labelled(label: str, texts: list[str]) -> Iterator[str]:
    for index, text in enumerate(texts):
        yield f"  {'' if index else label + ':':<{_LABEL_WIDTH}} {plain(text)}"


def print_facts(heading: str, facts: Mapping[str, Iterable[str]]) -> None:
    """Leaves out the empty ones."""
    print(plain(heading))
    for label, texts in facts.items():
        for line in labelled(label, list(filter(None, texts))):
            print(line)


def print_rows(rows: Iterable[Sequence[object]], least: Sequence[int] = (), indent: str = "") -> list[int]:
    """Never wraps or cuts a cell, so that the output can go through grep. Returns the widths of the columns."""
    lines = [[plain(str(cell)) or NOTHING for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    widths = list(map(max, widths, least or widths))
    padded = (map(_padded, line, widths) for line in lines)
    print("".join([f"{indent}{'  '.join(cells).rstrip()}\n" for cells in padded]), end="", flush=True)
    return widths


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    print_rows((header, *rows), indent=indent)


def _padded(text: str, width: int) -> str:
    return text.ljust(width) if text.isascii() else text + " " * (width - _width(text))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
