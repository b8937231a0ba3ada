"""The saved file: a NumPy ``.npz`` archive of plain arrays, with a JSON header among them."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

FORMAT, VERSION = "gpytorch_dignet", 1
Group = dict[str, Tensor]


def _plain(value: Any) -> Any:
    """Tag what JSON would refuse or change: arrays, and dictionaries whose keys are not strings."""
    if isinstance(value, dict):
        return {"pairs": [[_plain(key), _plain(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray | Tensor):
        array = np.asarray(value)
        values = array.astype(str) if array.dtype.kind in "MS" else array
        return {"array": _plain(values.tolist()), "dtype": array.dtype.str}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _restore(tagged: dict[str, Any]) -> Any:
    return (
        dict(tagged["pairs"]) if "pairs" in tagged else np.array(tagged["array"], tagged["dtype"])
    )


def write(path: str | os.PathLike[str], header: dict[str, Any], groups: list[Group]) -> None:
    target = Path(path).resolve()
    header = {"format": FORMAT, "version": VERSION, "groups": len(groups), **header}
    arrays: dict[str, Any] = {
        "header": np.frombuffer(json.dumps(_plain(header)).encode(), np.uint8)
    }
    for k, group in enumerate(groups):
        arrays |= {f"{k}/{name}": tensor.numpy(force=True) for name, tensor in group.items()}
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def reading(
    path: str | os.PathLike[str], kind: str
) -> Iterator[tuple[dict[str, Any], list[Group]]]:
    """Yield the header and the groups. Any sign of damage, also in the caller, names the file."""
    with Path(path).open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(archive["header"].tobytes(), object_hook=_restore)
            if header["format"] != FORMAT:
                raise KeyError("format")
            if header["version"] > VERSION:
                raise ValueError(f"it has the newer format {header['version']}. Upgrade {FORMAT}")
            if header["class"] != kind:
                raise ValueError(f"it holds a {header['class']}. Use that class's load")
            groups: list[Group] = [{} for _ in range(header["groups"])]
            for key in set(archive.files) - {"header"}:
                number, name = key.split("/")
                groups[int(number)][name] = torch.from_numpy(archive[key])
            yield header, groups
        except (zipfile.BadZipFile, EOFError, LookupError, TypeError) as error:
            problem = "it is truncated or damaged, or was not written by save"
            raise ValueError(f"Cannot load {path} as a {kind}: {problem}.") from error
        except ValueError as error:
            raise ValueError(f"Cannot load {path} as a {kind}: {error}.") from error
