"""Every public entry point holds the fork gate. See `seethru._core.fork_safety`."""

import inspect
from functools import cached_property

import seethru
from seethru._core.fork_safety import block_forks

GATED_CODE = block_forks(print).__code__


def iterate_entry_points(namespace):
    """Yield the public functions, methods and cached properties that a module or class exposes."""
    for name in getattr(namespace, "__all__", None) or list(vars(namespace)):
        if name.startswith("_") and name != "__call__":
            continue
        is_module = inspect.ismodule(namespace)
        member = getattr(namespace, name) if is_module else vars(namespace)[name]
        member = member.func if isinstance(member, cached_property) else getattr(member, "__func__", member)
        module_name = member.__name__ if inspect.ismodule(member) else getattr(member, "__module__", "")
        is_imported = is_module and not hasattr(namespace, "__all__") and module_name != namespace.__name__
        # The containers in `_core` only validate and reshape arrays.
        if is_imported or not module_name.startswith("seethru") or module_name.startswith("seethru._core"):
            continue
        if inspect.isfunction(member):
            yield member
        elif inspect.ismodule(member):
            yield from iterate_entry_points(member)
        elif inspect.isclass(member):
            for base in member.__mro__[:-1]:
                yield from iterate_entry_points(base)


def find_ungated_entry_points():
    return {function for function in iterate_entry_points(seethru) if function.__code__ is not GATED_CODE}


def test_every_public_entry_point_blocks_forks():
    assert seethru.separate in iterate_entry_points(seethru)
    assert not find_ungated_entry_points()
