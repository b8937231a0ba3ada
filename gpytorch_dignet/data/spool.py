"""Arrays that may not fit in memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable

import numpy as np

_MEMORY_BYTES = 1 << 27


class Spool:
    """Joins arrays along their first axis, in a nameless temporary file once they grow large."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115 (see __exit__)
        self._like: np.ndarray | None = None

    def __enter__(self) -> Spool:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, part: np.ndarray) -> None:
        like = self._like = part[:0].copy() if self._like is None else self._like
        if part.shape[1:] != like.shape[1:] or not np.can_cast(part.dtype, like.dtype):
            raise ValueError(
                f"A batch has rows of {part.dtype} {part.shape[1:]}, but the first had "
                f"{like.dtype} {like.shape[1:]}. Give every batch the same columns and type."
            )
        self._file.write(part.astype(like.dtype, copy=False).tobytes())

    def array(self) -> np.ndarray:
        """The parts so far, read-only. The array outlives the spool."""
        if self._like is None:
            return np.empty((0, 0))
        size, dtype, shape = self._file.tell(), self._like.dtype, (-1, *self._like.shape[1:])
        self._file.seek(0)
        if size > _MEMORY_BYTES:
            return np.asarray(np.memmap(self._file, dtype, "r")).reshape(shape)
        return np.frombuffer(self._file.read(), dtype).reshape(shape)


def spooled(parts: Iterable[np.ndarray]) -> np.ndarray:
    with Spool() as spool:
        for part in parts:
            spool.append(part)
        return spool.array()
