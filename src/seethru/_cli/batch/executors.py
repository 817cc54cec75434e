"""Running a batch's scenes in local single-threaded processes, or on a Dask cluster.

The standard library's pools lose all their work, or hang, when one process dies. Here that affects only one scene.
A worker imports this module before it limits its threads, so it must not import a numerical library.
"""

import logging
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection, wait

from seethru._cli.batch.scenes import SceneResult, SceneTask, run_scene
from seethru._cli.execution import CLEANUP_TIMEOUT_SECONDS, initialize_worker_process
from seethru._cli.terminal import print_notice, report_jit_compilation
from seethru._core.errors import InputError, require_extra

# Windows waits on at most 63 handles at once; 61 is the standard library's limit for a pool there.
_MAX_WORKERS = 61 if sys.platform == "win32" else sys.maxsize
_CONNECT_TIMEOUT_SECONDS = 10


def run_scenes_locally(scenes: Sequence[SceneTask], worker_count: int) -> Generator[SceneResult]:
    """Run scenes in processes on this machine. A scene whose worker dies is retried once, after the others.

    Args:
        scenes: The scenes to run.
        worker_count: The maximum number of processes.

    Yields:
        Each scene's result, in order of completion. Closing the generator stops the workers.
    """
    pending = deque(scenes)
    retried_names: set[str] = set()
    busy_workers: dict[Connection, tuple[_WorkerProcess, SceneTask]] = {}
    workers: list[_WorkerProcess] = []
    idle_workers: list[_WorkerProcess] = []
    try:
        while pending or busy_workers:
            while pending and len(busy_workers) < min(worker_count, _MAX_WORKERS):
                if not idle_workers:
                    workers.append(_WorkerProcess(reports_compilation=not workers))
                worker = idle_workers.pop() if idle_workers else workers[-1]
                scene = pending.popleft()
                busy_workers[worker.pipe] = worker, scene
                with suppress(OSError):  # receive_result detects a dead worker
                    worker.pipe.send(scene)
            ready_pipes = wait(list(busy_workers))
            for worker, scene in [busy_workers.pop(pipe) for pipe in list(busy_workers) if pipe in ready_pipes]:
                if result := worker.receive_result():
                    idle_workers.append(worker)
                    yield result
                elif scene.name in retried_names:
                    yield SceneResult(scene.name, "failed", "its worker died twice; if memory ran out, lower --workers")
                else:
                    retried_names.add(scene.name)
                    pending.append(scene)
    finally:
        for worker, _ in busy_workers.values():
            worker.process.terminate()
        for worker in workers:
            worker.stop()


class _WorkerProcess:
    """A child process that receives scenes and returns results through `pipe`."""

    def __init__(self, *, reports_compilation: bool) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy locks that other threads hold
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=_run_worker_loop, args=(child_pipe, reports_compilation), daemon=True)
        self.process.start()
        child_pipe.close()

    def receive_result(self) -> SceneResult | None:
        """Return the next result, or None if the process died."""
        try:
            return self.pipe.recv()
        except EOFError, OSError:
            self.stop()
            return None

    def stop(self) -> None:
        """Close the pipe, and kill the process unless it exits within `CLEANUP_TIMEOUT_SECONDS`."""
        self.pipe.close()
        self.process.join(CLEANUP_TIMEOUT_SECONDS)
        self.process.kill()
        self.process.join()


def _run_worker_loop(pipe: Connection, reports_compilation: bool) -> None:
    """Run the scenes that arrive on `pipe` until it closes."""
    initialize_worker_process()
    with report_jit_compilation() if reports_compilation else nullcontext(), suppress(EOFError, OSError):
        while True:
            pipe.send(run_scene(pipe.recv()))
    os._exit(0)  # all output is written, and interpreter shutdown is slow


def run_scenes_on_cluster(scenes: Sequence[SceneTask], scheduler: str) -> Generator[SceneResult]:
    """Run scenes on a Dask cluster. The scheduler reassigns a dead worker's scenes.

    Args:
        scenes: The scenes to run. The workers must see their files under the same paths.
        scheduler: The scheduler's address.

    Yields:
        Each scene's result, in order of completion.
    """
    with require_extra("cluster", "--scheduler"):
        from distributed import Client, KilledWorker, as_completed
        from distributed.client import ClosedClientError

    with _disable_logging():
        try:
            client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at {scheduler} ({error})") from error
        pending_names = {scene.name for scene in scenes}
        with client, suppress(OSError, CancelledError, ClosedClientError):
            if not client.nthreads():
                print_notice(f"waiting for workers to join {scheduler}")
            futures = {client.submit(run_scene, scene, pure=False): scene for scene in scenes}
            for future in as_completed(futures, loop=client.loop):
                name = futures.pop(future).name
                if future.status == "cancelled":
                    continue
                try:
                    result = future.result()
                except KilledWorker:
                    message = "every worker that tried it died; start them with --memory-limit 0, or start fewer"
                    result = SceneResult(name, "failed", message)
                except Exception as error:  # such as a worker without seethru
                    if client.status != "running":
                        continue
                    result = SceneResult(name, "failed", f"the cluster could not run it: {error}")
                future.release()  # otherwise the scheduler reruns the scene if the worker that holds its result dies
                pending_names.remove(name)
                yield result
    message = f"lost the connection to the Dask scheduler at {scheduler}; run the same command again to resume"
    yield from (SceneResult(name, "failed", message) for name in pending_names)


@contextmanager
def _disable_logging() -> Iterator[None]:
    """Dask, Tornado and asyncio each log tracebacks for a lost connection, through loggers that Dask configures."""
    previous_level = logging.root.manager.disable
    logging.disable(previous_level if sys.flags.dev_mode else logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(previous_level)
