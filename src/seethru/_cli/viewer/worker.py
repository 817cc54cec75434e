"""The worker process for long tasks. Cancellation kills it immediately, and a crash does not affect the server."""

import asyncio
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from seethru._cli.execution import configure_process
from seethru._cli.terminal import EXPECTED_ERRORS
from seethru._cli.viewer.messages import format_page_error
from seethru._core.errors import InputError
from seethru._core.progress import ProgressCallback

_ERROR_TYPES = {"input_error": InputError, "system_error": ChildProcessError, "internal_error": RuntimeError}
_KILLED_MESSAGE = "the worker process was killed, possibly because the system ran out of memory"


class WorkerProcess:
    """Runs one task at a time. The process is reused between tasks, so libraries are imported only once."""

    def __init__(self) -> None:
        self._worker: tuple[BaseProcess, Connection] | None = None

    async def run_task[T](self, task: Callable[[ProgressCallback], T], progress: ProgressCallback) -> T:
        """Run `task` in the worker process, which is started if necessary.

        Args:
            task: A picklable function of a progress callback.
            progress: Receives the task's progress, on the event loop's thread.

        Returns:
            The return value of `task`.

        Raises:
            InputError: The task raised that error.
            ChildProcessError: The task raised another of `EXPECTED_ERRORS`, or the process was killed.
            RuntimeError: The task raised any other exception. The message is its traceback.
        """
        if self._worker is None or not self._worker[0].is_alive():
            self._worker = _start_process()
        _, connection = self._worker
        try:
            connection.send(task)
            while (message := await asyncio.to_thread(connection.recv))[0] == "progress":
                progress(*message[1:])
        except (EOFError, OSError) as error:
            self.stop()
            raise ChildProcessError(_KILLED_MESSAGE) from error
        message_type, payload = message
        if message_type == "result":
            return payload
        raise _ERROR_TYPES[message_type](payload)

    def stop(self) -> None:
        """Kill the process. The caller must also cancel any coroutine that awaits `run_task`."""
        if self._worker:
            process, _ = self._worker
            process.kill()
            process.join()
        self._worker = None


def _start_process() -> tuple[BaseProcess, Connection]:
    context: Any = multiprocessing.get_context("spawn")  # a fork would copy locks that other threads hold
    parent_connection, child_connection = context.Pipe()
    process = context.Process(target=_run_worker_loop, args=[child_connection], daemon=True)
    process.start()
    child_connection.close()
    return process, parent_connection


def _run_worker_loop(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C signals the process group; only the server handles it
    configure_process()
    send_lock = threading.Lock()  # several threads may report progress

    def send_progress(stage: str, fraction: float) -> None:
        with send_lock:
            connection.send(("progress", stage, float(fraction)))

    with suppress(EOFError, OSError):  # the server has exited
        while True:
            connection.send(_execute_task(connection.recv(), send_progress))
    os._exit(0)


def _execute_task(task: Callable[[ProgressCallback], object], progress: ProgressCallback) -> tuple[str, object]:
    """Return the type and the payload of the task's final message."""
    try:
        return "result", task(progress)
    except EXPECTED_ERRORS as error:
        return "input_error" if isinstance(error, InputError) else "system_error", format_page_error(error)
    except Exception:
        return "internal_error", traceback.format_exc()
