"""A readers-writer gate that makes `os.fork` safe while other threads run seethru.

A forked child inherits the locks of threads that do not exist in it, and OpenBLAS and OpenCV shut down their thread
pools even while another thread is using them. A fork must therefore wait until no other thread is inside a library.

A thread holds the gate in shared mode while it computes: every public function is decorated with `block_forks`. It
releases the gate at safe points, which are the boundaries between the work items of `threads.map_threads`, and calls
of a progress callback. The fork hook acquires the gate exclusively.
"""

# Fork hooks run in reverse order of registration. These modules' hooks take locks that a working thread may need, so
# they must be registered before the hook that waits for such threads.
import concurrent.futures.thread  # noqa: F401
import functools
import logging  # noqa: F401
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_POLL_INTERVAL_SECONDS = 0.001
_FORK_TIMEOUT_SECONDS = 120  # bounds the wait for a thread that is stuck, such as on a read from a pipe

_pending_fork_lock = threading.RLock()  # held from the request of a fork, so that new work cannot starve it
_gate_lock = threading.RLock()  # held during the fork itself, so that no thread can acquire the gate
_active_thread_ids: set[int] = set()  # the threads that hold the gate
_suspended_states: list[tuple[bool, int | None]] = []  # whether the forking thread held it, and OpenCV's thread count


def block_forks[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function so that a fork in another thread waits until it returns or reaches a safe point.

    Calls may be nested. On a generator function this has no effect; decorate the function that computes each item.
    """

    @functools.wraps(function)
    def call_with_gate(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not _is_gate_held():
            with _pending_fork_lock:  # wait for a pending fork
                pass
        with _override_gate_state(is_held=True):
            return function(*args, **kwargs)

    return call_with_gate


def allow_forks() -> AbstractContextManager[None]:
    """Return a context manager that releases the gate. Use it only where the thread is not inside a library call.

    On exit it does not yield to a pending fork, because the thread may hold a lock that an active thread needs.
    """
    return _override_gate_state(is_held=False)


def _is_gate_held() -> bool:
    return threading.get_ident() in _active_thread_ids


@contextmanager
def _override_gate_state(*, is_held: bool) -> Iterator[None]:
    was_held = _is_gate_held()
    try:
        _set_gate_state(is_held=is_held)
        yield
    finally:
        _set_gate_state(is_held=was_held)


def _set_gate_state(*, is_held: bool) -> None:
    """Acquire or release the gate for the calling thread."""
    if not is_held:
        _active_thread_ids.discard(threading.get_ident())
    elif not _is_gate_held():
        with _gate_lock:
            _active_thread_ids.add(threading.get_ident())


def _acquire_gate_exclusively() -> None:
    """Acquire `_gate_lock` at a moment when no thread holds the gate, or when the timeout expires."""
    # Polling needs no condition variable, whose lock another thread could hold at the moment of the fork.
    deadline = time.monotonic() + _FORK_TIMEOUT_SECONDS
    while True:
        _gate_lock.acquire()
        if not _active_thread_ids or time.monotonic() > deadline:
            return
        _gate_lock.release()
        time.sleep(_POLL_INTERVAL_SECONDS)


def _prepare_fork() -> None:
    was_held = _is_gate_held()
    _set_gate_state(is_held=False)  # otherwise two threads that fork at once would wait for each other
    _pending_fork_lock.acquire()
    _acquire_gate_exclusively()
    opencv_thread_count = None
    if opencv := sys.modules.get("cv2"):  # the child would wait indefinitely for the threads of OpenCV's pool
        opencv_thread_count = opencv.getNumThreads()
        opencv.setNumThreads(1)
    _suspended_states.append((was_held, opencv_thread_count))


def _resume_after_fork() -> None:
    if _suspended_states:  # empty if KeyboardInterrupt aborted `_prepare_fork`
        was_held, opencv_thread_count = _suspended_states.pop()
        if opencv_thread_count is not None:
            sys.modules["cv2"].setNumThreads(opencv_thread_count)
        _set_gate_state(is_held=was_held)
        _gate_lock.release()
    _pending_fork_lock.release()


def _resume_in_child() -> None:
    _active_thread_ids.clear()  # after a timeout it lists threads that the child does not have
    _resume_after_fork()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(before=_prepare_fork, after_in_parent=_resume_after_fork, after_in_child=_resume_in_child)
