"""The disk cache of compiled kernels. No other module may use Numba's private cache API.

The public `cache=True` is not sufficient, for three reasons:

- Its key cannot be extended, so it loads stale code after a change outside the kernel's source file.
- It raises an exception when a cache file is corrupt or the disk is full.
- It imports the entire compiler before it loads a cached kernel, which adds 0.3 s to every process.

Numba still selects the cache directory, so `NUMBA_CACHE_DIR` and `NUMBA_CACHE_LOCATOR_CLASSES` apply.

pyproject.toml caps Numba's version because of this module. Before raising the cap, compare the module with
`numba/core/caching.py` and run tests/core/test_jit.py.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys


def enable_disk_cache(dispatcher: Any, get_fingerprint: Callable[[], str]) -> None:
    """Cache a kernel's machine code on disk, unless no cache directory is writable.

    Args:
        dispatcher: The result of `numba.njit`.
        get_fingerprint: Returns a hash of everything that the machine code depends on. It is called when the kernel
            first runs with each signature.
    """
    with suppress(RuntimeError):  # neither the installation nor the user's cache directory is writable
        dispatcher._cache = _KernelCache(dispatcher.py_func, get_fingerprint)


class _KernelCache(FunctionCache):
    """A function cache that is keyed on a fingerprint, and treats every failure as a cache miss."""

    _cache_file: Any

    def __init__(self, function: Callable[..., Any], get_fingerprint: Callable[[], str]) -> None:
        super().__init__(function)
        self._get_fingerprint = get_fingerprint

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the cached compile result, or None. Numba calls this before it compiles and saves."""
        fingerprint = self._get_fingerprint()
        # Numba writes the index before the data. With the fingerprint in the file names, an interrupted write cannot
        # leave a new index that points to the data of an older version.
        file_stem = f"{self._impl.filename_base}.{fingerprint}"
        self._cache_file = IndexDataCacheFile(self.cache_path, file_stem, self._cache_file._source_stamp)
        try:
            # The base class imports the entire compiler here, but cached code needs only the runtime.
            with global_compiler_lock:
                rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except Exception:  # unpickling a corrupt file can raise any exception
            self._delete_index()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        """Save a compile result, if the disk accepts it."""
        try:
            super().save_overload(sig, data)
        except Exception:
            self._delete_index()  # it may point to a leftover data file of another signature

    def _delete_index(self) -> None:
        with suppress(OSError):
            Path(self._cache_file._index_path).unlink()
