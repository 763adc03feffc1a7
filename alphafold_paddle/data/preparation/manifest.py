"""A table of chains, for files that follow no layout."""

import csv
import io
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from alphafold_paddle.data.preparation.folders import alignment_files, entry_of
from alphafold_paddle.data.preparation.tasks import Request, Task
from alphafold_paddle.errors import UserError, did_you_mean, reading
from alphafold_paddle.formats.files import read_text

logger = logging.getLogger(__name__)

COLUMNS = ("structure", "chain", "alignments", "name", "split", "cluster")
_SPLITS = ("train", "valid", "test", "distill")


def manifest_tasks(path: Path, single_sequence: bool) -> list[Task]:
    """Paths are relative to the table. Without a column of alignments, all chains are single sequences."""
    requests: dict[tuple[Path, bool], list[Request]] = defaultdict(list)
    lines: dict[object, int] = {}
    for line, row in _rows(path):
        where = f"{path}, line {line}"
        single_sequence = single_sequence or "alignments" not in row
        structure, split = _existing(path, row["structure"], where), row.get("split", "").lower() or None
        if split not in (None, *_SPLITS):
            raise UserError(f"{where}: the split {row['split']!r} is not one of {', '.join(_SPLITS)}")
        files = alignment_files(_existing(path, row["alignments"], where)) if row.get("alignments") else ()
        chain_id, name, cluster = (row.get(column) or None for column in ("chain", "name", "cluster"))
        if (first := lines.setdefault(name or (structure, chain_id, files), line)) != line:
            raise UserError(f"{where}: line {first} has this chain already")
        request = Request(chain_id, files, name=name, split=split, cluster=cluster)
        requests[structure, split == "distill"].append(request)
    if not requests:
        raise UserError(f"{path} lists no chain")
    return [
        Task(f"manifest/{predicted}/{file}", entry_of(file), file, tuple(wanted), predicted, False, single_sequence)
        for (file, predicted), wanted in requests.items()
    ]


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    with reading(path, "the manifest"):
        text = re.sub(r"\Asep=.", "", read_text(path))  # a spreadsheet's hint
        first = next((line for line in text.split("\n") if line.strip() and not line.startswith("#")), "")
        reader = csv.reader(io.StringIO(text), delimiter=max(",\t;", key=first.count), skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    rows = [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("#")]
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    for column in filter(None, header):
        hint = "" if column in COLUMNS else did_you_mean(column, COLUMNS)
        if hint or header.count(column) > 1:
            raise UserError(f"{path}, line {rows[0][0]}: the column {column!r} is unknown or repeated{hint}")
        if column not in COLUMNS and "structure" in header:
            logger.warning(f"{path}: the column {column!r} is not used; those that are: {', '.join(COLUMNS)}")
    if "structure" not in header:
        raise UserError(f"{path}: the first line must name the column 'structure'")
    for line, cells in rows[1:]:
        if any(cell for index, cell in enumerate(cells) if index >= len(header) or not header[index]):
            raise UserError(f"{path}, line {line}: it has a cell that no column names")
        yield line, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def _existing(manifest: Path, cell: str, where: str) -> Path:
    path = (manifest.parent / os.path.expanduser(cell)).absolute()  # noqa: PTH111
    if not (cell and os.access(str(path).replace("\0", "?"), os.F_OK)):
        raise UserError(f"{where}: there is no {str(path)!r}" if cell else f"{where}: the structure is missing")
    return path
