"""The package's few optional C helpers, built with the system's compiler and kept in the cache."""

import ctypes
import functools
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from clinfer.device import cache

_FLAGS = ("-O2", "-shared", "-fPIC", "-pthread")


@functools.cache
def compiled_library(source: Path) -> ctypes.CDLL | None:
    """None where it can't be built."""
    key = cache.cache_key(source.read_bytes(), platform.machine(), *platform.libc_ver())
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, f"{source.stem}.so")
            if (binary := cache.read("host", key)) is not None:
                library.write_bytes(binary)
            elif compiler := shutil.which("cc"):
                command = [compiler, *_FLAGS, "-o", os.fspath(library), os.fspath(source)]
                subprocess.run(command, check=True, capture_output=True, timeout=30)
                cache.write("host", key, [library.read_bytes()])
            return ctypes.CDLL(os.fspath(library))
    except (OSError, subprocess.SubprocessError):
        return None
