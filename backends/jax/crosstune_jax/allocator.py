"""On a CPU, XLA takes a program's scratch memory from malloc at every call: a gigabyte or more."""

import ctypes
import os
import platform

MALLOC_SETTINGS = {"M_TRIM_THRESHOLD": (-1, -1), "M_MMAP_MAX": (-4, 0)}
"""Each setting's number and value: never give the heap back, and take every block from it."""


def reuse_freed_memory() -> None:
    """Spare each micro-batch the faults of fresh pages, unless the user has tuned malloc themselves."""
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        for number, value in MALLOC_SETTINGS.values():
            ctypes.CDLL(None).mallopt(number, value)
