"""The kernel cache never loads stale code, and its failures cost only compile time."""

import errno
import types

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from seethru._core import jit
from seethru._core.jit import jit_kernel


def multiply_by_two(number):
    return 2 * number


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_corrupt_cache_file_is_rebuilt(tmp_path, pattern):
    jit_kernel(multiply_by_two)(1)
    (cache_file,) = tmp_path.rglob(pattern)
    cache_file.write_bytes(cache_file.read_bytes()[:40])
    assert jit_kernel(multiply_by_two)(2) == 4
    reloaded_kernel = jit_kernel(multiply_by_two)
    assert (reloaded_kernel(3), reloaded_kernel.stats.cache_hits.total()) == (6, 1)


def test_full_disk_leaves_no_dangling_index(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_save_data", raise_disk_full)
    assert jit_kernel(multiply_by_two)(2) == 4
    assert not list(tmp_path.rglob("*.nbi"))


def test_kernel_runs_without_a_writable_cache_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    kernel = jit_kernel(multiply_by_two)
    assert (kernel(2), kernel.stats.cache_path) == (4, None)


def test_changed_compile_option_invalidates_cache(monkeypatch):
    jit_kernel(multiply_by_two)(1)
    monkeypatch.setitem(jit._KERNEL_OPTIONS, "error_model", "python")
    kernel = jit_kernel(multiply_by_two)
    assert (kernel(2), kernel.stats.cache_hits.total()) == (4, 0)


@pytest.mark.parametrize("expression", ["CONSTANT", "TABLE[0]", "module.CONSTANT", "get_constant()", "get_literal()"])
def test_changed_import_invalidates_cache(tmp_path, expression):
    kernel_path = tmp_path / "kernel.py"
    kernel_path.write_text(f"def evaluate(): return {expression}")

    def run_kernel(value):
        dependency_source = (
            "import numpy\n"
            "from seethru._core.jit import jit_inline\n"
            f"CONSTANT = {value}\n"
            f"TABLE = numpy.array([{value}])\n"
            "get_constant = jit_inline(lambda: CONSTANT)\n"
            f"get_literal = jit_inline(lambda: {value})\n"
        )
        module = types.ModuleType("dependency")
        exec(dependency_source, vars(module))
        # Numba imports a kernel's module by name when it loads cached code, so the name must be importable.
        namespace = vars(module) | {"module": module, "__name__": "seethru"}
        exec(compile(kernel_path.read_text(), str(kernel_path), "exec"), namespace)
        kernel = jit_kernel(namespace["evaluate"])
        return kernel(), kernel.stats.cache_hits.total()

    assert [run_kernel(value) for value in (1, 2, 2)] == [(1, 0), (2, 0), (2, 1)]
