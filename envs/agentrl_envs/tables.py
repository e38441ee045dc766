"""Rows of a user's JSONL, JSON, CSV or Parquet file, each with the place that an error should name."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentrl_envs.common import SetupError, require

Row = dict[str, Any]


def column_name(name: str) -> str:
    return name.strip().casefold()


def read_rows(file: str, *, key: str) -> Iterator[tuple[str, Row]]:
    """Blank rows are skipped, and columns are named by `column_name`. A CSV's header is its first row with `key`."""
    path = Path(file).expanduser()
    readers = {".jsonl": _jsonl, ".ndjson": _jsonl, ".json": _json, ".csv": _csv, ".tsv": _csv, ".parquet": _parquet}
    if path.suffix.lower() not in readers:
        raise SetupError(f"{path} must be one of {', '.join(readers)}")
    try:
        for place, row in readers[path.suffix.lower()](path, column_name(key)):
            if not isinstance(row, dict):
                raise SetupError(f"{path}, {place}: expected an object, not {row!r:.80}")
            if any(value is not None and str(value).strip() for value in row.values()):
                yield f"{path}, {place}", {column_name(name): value for name, value in row.items()}
    except UnicodeError as error:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error


def _jsonl(path: Path, key: str) -> Iterator[tuple[str, Any]]:
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in ((number, line) for number, line in enumerate(lines, 1) if line.strip()):
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise SetupError(f"{path}, line {number}: not JSON: {error.msg} at column {error.colno}") from None


def _json(path: Path, key: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(rows := json.loads(path.read_bytes()), list):
        raise SetupError(f"{path} must hold a list of objects")
    return ((f"item {number}", row) for number, row in enumerate(rows, 1))


def _parquet(path: Path, key: str) -> Iterator[tuple[str, Any]]:
    require("questions", "pyarrow")
    from pyarrow import parquet

    rows = (row for batch in parquet.ParquetFile(path).iter_batches() for row in batch.to_pylist())
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _csv(path: Path, key: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(2**31 - 1)
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = file.readlines()
    headers = (
        (skipped, separator, names)
        for skipped, line in enumerate(lines[:20])
        for separator in ",;\t|"
        if key in (names := list(map(column_name, next(csv.reader([line], delimiter=separator), []))))
    )
    skipped, separator, names = next(headers, (0, "", []))
    if not names:
        raise SetupError(f"{path} has no header with the column {key!r}; it begins {''.join(lines[:1])!r:.200}")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise SetupError(f"{path}, line {skipped + 1}: the column {repeated[0]!r} appears twice")
    reader, line = csv.reader(lines[skipped + 1 :], delimiter=separator, strict=True), skipped + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(
                    f"{len(cells)} cells under {len(names)} columns; put a cell with {separator!r} in quotes"
                )
            if list(map(column_name, cells)) != names:  # files that were joined repeat their header
                yield f"line {line}", dict(zip(names, cells, strict=False))
            line = skipped + 2 + reader.line_num
    except csv.Error as error:
        raise SetupError(f"{path}, line {line}: {error}") from None
