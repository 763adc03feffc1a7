"""Opening a file whether or not it is gzipped, and replacing one without ever leaving half of it."""

import gzip
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alphafold_paddle.errors import reading, writing


def open_binary(path: Path) -> io.BufferedIOBase:
    """Gzip is recognised by its content: files are often renamed or unpacked in place."""
    with path.open("rb") as file:
        magic = file.read(2)
    if not magic:
        raise ValueError("the file is empty")
    return gzip.open(path) if magic == b"\x1f\x8b" else path.open("rb")


def read_text(path: Path) -> str:
    """A text file as any system's editor saves it, with plain newlines."""
    with open_binary(path) as file:
        data = file.read()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return data.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def read_rows(path: Path, what: str) -> list[tuple[int, list[str]]]:
    """The line number and the words of each line that is neither blank nor a `#` comment."""
    with reading(path, what):
        rows = enumerate((line.split() for line in read_text(path).split("\n")), 1)
    return [(number, words) for number, words in rows if words and not words[0].startswith("#")]


@contextmanager
def replacing(path: Path, what: str) -> Iterator[io.BufferedWriter]:
    """Write to a temporary file that takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path, what):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's list of names, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
