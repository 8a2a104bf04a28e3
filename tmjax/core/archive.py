"""The container of saved objects and checkpoints: NumPy's .npz, with a JSON header, written atomically."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

PathLike = str | os.PathLike[str]


class FileError(ValueError):
    """A file is not one that this version of tmjax can read, or an object is not one that it can write."""


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is whole."""
    path = Path(path).resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_archive(path: PathLike, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write a header of JSON values, and named arrays."""
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, header=text, **arrays)


def read_archive(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and arrays that `write_archive` wrote."""
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("header").tobytes()), arrays
