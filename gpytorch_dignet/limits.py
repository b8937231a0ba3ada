"""The sizes past which input is refused, before anything is allocated."""

from __future__ import annotations

import psutil

MAX_COLUMNS = 2000
MAX_CLASSES = 256
#: Rows times columns of the largest product of kernels, which can only be dense.
MAX_PRODUCT_ENTRIES = 1 << 26


def require_memory(num_bytes: float, purpose: str, remedy: str) -> None:
    if num_bytes > 1 << 28 and num_bytes > (available := psutil.virtual_memory().available):
        raise MemoryError(
            f"{purpose} needs about {num_bytes / 2**30:.1f} GiB of memory, "
            f"but {available / 2**30:.1f} GiB is available. {remedy}"
        )
