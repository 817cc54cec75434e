"""Decorators that compile numerical loops with Numba.

Kernels are serial and release the GIL; `threads.map_threads` runs them in parallel. Numba's own threading layers are
not used, because they either terminate forked children or abort when several Python threads call them.

Machine code is cached on disk under a fingerprint of everything that was compiled into it. Numba's own key covers
only the kernel's source file, so it would load stale code after a change to a compile option, or to a constant or
helper that the kernel imports.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import llvmlite
import numba
import numpy as np

from seethru._core.numba_cache import enable_disk_cache

# The flags that let reductions vectorize, without those that assume that NaN and infinity never occur.
_FASTMATH_FLAGS = {"reassoc", "contract", "arcp", "nsz"}
_KERNEL_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": _FASTMATH_FLAGS, "no_cfunc_wrapper": True}
_INLINE_OPTIONS = _KERNEL_OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
_FINGERPRINT_LENGTH = 16  # hexadecimal digits; short, because Windows limits the length of a path


def jit_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function on its first call, and cache the machine code for later processes.

    Args:
        function: A function that Numba can compile in nopython mode.

    Returns:
        The Numba dispatcher. It releases the GIL while it runs.
    """
    dispatcher = numba.njit(**_KERNEL_OPTIONS)(function)
    # The fingerprint is deferred to the first call, because a kernel may use globals that are defined after it.
    enable_disk_cache(dispatcher, functools.partial(compute_fingerprint, function))
    return cast(Function, dispatcher)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare a small helper that is inlined into the kernels that call it.

    Args:
        function: A function that Numba can compile in nopython mode.

    Returns:
        A Numba dispatcher that only compiled code can call.
    """
    return cast(Function, numba.njit(**_INLINE_OPTIONS)(function))


def compute_fingerprint(function: Callable[..., Any]) -> str:
    """Hash the library versions, the compile options, `function`, and the helpers and constants that it uses."""
    versions = (numba.__version__, llvmlite.__version__, np.__version__)
    tokens = _serialize((versions, _KERNEL_OPTIONS, _INLINE_OPTIONS, function), visited=set())
    return hashlib.sha256("\0".join(tokens).encode()).hexdigest()[:_FINGERPRINT_LENGTH]


def _serialize(value: Any, visited: set[FunctionType]) -> Iterator[str]:
    """Yield strings that identify a compile-time value, and are the same in every process."""
    if callable(value):
        value = inspect.unwrap(value)  # a dispatcher or an intrinsic wraps a Python function
    yield type(value).__name__
    match value:
        case FunctionType():
            yield from _serialize_function(value, visited)
        case CodeType():
            yield from _serialize((value.co_code, value.co_names, value.co_consts), visited)
        case np.ndarray():
            yield from (str(value.dtype), str(value.shape), hashlib.sha256(value.tobytes()).hexdigest())
        case dict():
            yield from _serialize(sorted(value.items()), visited)
        case set() | frozenset():
            yield from sorted(map(repr, value))
        case tuple() | list():
            yield str(len(value))
            for item in value:
                yield from _serialize(item, visited)
        case ModuleType():
            yield value.__name__
        case _ if type(value).__repr__ is not object.__repr__:  # the default repr is only a memory address
            yield repr(value)


def _serialize_function(function: FunctionType, visited: set[FunctionType]) -> Iterator[str]:
    """Yield strings that identify a function and, recursively, the globals that it reads."""
    yield function.__qualname__
    if function in visited or _is_library_module(function.__module__):
        return
    visited.add(function)
    code = function.__code__
    # The source file also covers Numba extensions that are registered in it, which no bytecode refers to.
    yield _hash_file(code.co_filename)
    closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    yield from _serialize((code, function.__defaults__, closure_values), visited)

    names = sorted(_collect_names(code))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        yield from _serialize(value, visited)
        if isinstance(value, ModuleType) and not _is_library_module(value.__name__):  # `module.CONSTANT`
            attributes = [vars(value)[name] for name in names if name in vars(value)]
            yield from _serialize(attributes, visited)


def _is_library_module(module_name: str) -> bool:
    """Return whether the version numbers in the fingerprint already cover a module."""
    return module_name.partition(".")[0] in ("numba", "llvmlite", "numpy")


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in `code` and in its nested functions."""
    nested_names = (_collect_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested_names)


@functools.cache
def _hash_file(path: str) -> str:
    """Return the SHA-256 digest of a source file, or an empty string if it is unreadable, as in a zipped package."""
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return ""
