"""Streams predictions to a `.npz`, `.csv` or `.jsonl` file, with a row for each example."""

import contextlib
import csv
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dist_train.errors import UsageError
from dist_train.storage import files, records

Columns = Mapping[str, np.ndarray]  # Some examples' outputs, by name.


def check_name(path: str) -> None:
    if not path.endswith(tuple(_WRITERS)):
        raise UsageError(f"--to={path} must end in {', '.join(_WRITERS)}, which picks the format.")
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Name a file.")


def write(path: str, parts: Iterable[Columns]) -> int:
    """Returns the number of examples. The file appears only when it is whole."""
    count = 0

    def counted() -> Iterator[Columns]:
        nonlocal count
        for part in parts:
            count += len(next(iter(part.values())))
            yield part

    with files.explained("write", path), files.replacing(files.absolute(path)) as partial:
        _WRITERS[os.path.splitext(path)[1]](partial, counted())
    return count


def _npz(path: str, parts: Iterator[Columns]) -> None:
    """Writes an .npz file. It holds one array after another, so each is spooled to disk first."""
    with contextlib.ExitStack() as stack:
        spools: dict[str, Any] = {}
        texts: dict[str, list[str]] = {}
        forms: dict[str, tuple[np.dtype[np.generic], tuple[int, ...]]] = {}
        for part in parts:
            for name, array in part.items():
                _require_fixed(name, array)
                if array.dtype == object:  # The longest text sets the type, so they wait in memory.
                    texts.setdefault(name, []).extend(np.vectorize(_text, [object])(array).tolist())
                    continue
                if name not in spools:
                    spools[name] = stack.enter_context(
                        tempfile.TemporaryFile(dir=os.path.dirname(path))
                    )
                    forms[name] = array.dtype, (0,)
                spools[name].write(array.tobytes())
                forms[name] = array.dtype, (forms[name][1][0] + len(array), *array.shape[1:])
        with zipfile.ZipFile(path, "w") as archive:
            for name, listed in texts.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.array(listed, str))
            for name, (dtype, shape) in forms.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_2_0(member, header)
                    spools[name].seek(0)
                    shutil.copyfileobj(spools[name], member)


def _csv(path: str, parts: Iterator[Columns]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for number, part in enumerate(parts):
            for name, array in part.items():
                _require_fixed(name, array)
            tables = {name: array.reshape(len(array), -1) for name, array in part.items()}
            if not number:
                writer.writerow(
                    records.as_cell(f"{name}_{n}" if table.shape[1] > 1 else name)
                    for name, table in tables.items()
                    for n in range(table.shape[1])
                )
            for rows in zip(*tables.values(), strict=True):
                writer.writerow(records.as_cell(_text(value)) for row in rows for value in row)


def _jsonl(path: str, parts: Iterator[Columns]) -> None:
    with open(path, "w", encoding="utf-8") as file:
        for part in parts:
            for rows in zip(*part.values(), strict=True):
                line = {
                    name: np.asarray(row, getattr(row, "dtype", object)).tolist()
                    for name, row in zip(part, rows, strict=True)
                }
                print(json.dumps(records.finite(line), default=_text), file=file)


def _text(value: object) -> object:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _require_fixed(name: str, array: np.ndarray) -> None:
    if array.dtype == object and not isinstance(array.flat[0], bytes | str):
        raise UsageError(f"The output {name!r} varies in length. Write it to .jsonl.")


_WRITERS = {".npz": _npz, ".csv": _csv, ".jsonl": _jsonl}
