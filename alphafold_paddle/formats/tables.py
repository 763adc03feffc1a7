"""CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from alphafold_paddle.formats.files import replacing

_FORMULA = tuple("=+-@\t\r")  # a spreadsheet would run text that begins so, and names come from users' files


def write_table(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    writer = csv.writer(text := io.StringIO())
    for row in (header, *rows):
        writer.writerow(f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA) else cell for cell in row)
    with replacing(path, "the table") as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))


def as_written(cell: str) -> str:
    """The text that `write_table` was given."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA) else cell
