"""Public functions preserve their inputs, and return the same result for any thread count and after a fork."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import seethru
from seethru import simulation
from seethru._core.fork_safety import block_forks
from seethru._core.progress import resolve_progress_callback
from seethru._core.threads import map_threads

TIMEOUT_SECONDS = 60
requires_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


def quantize_with_copy(image):
    """Return 8-bit pixels, and a copy for detecting modifications."""
    pixels = image if image.dtype == np.uint8 else np.rint(image.clip(0, 1) * 255).astype(np.uint8)
    return pixels, pixels.copy()


def make_glass_job(**options):
    images, original = quantize_with_copy(simulation.glass_photos(shape=(150, 200)).photos)
    return images, original, lambda: seethru.separate(images, **options).layers


def make_grid_job(call):
    views, original = quantize_with_copy(simulation.obstructed_light_field(shape=(96, 112), grid=(3, 3)).field.views)
    return views, original, lambda: call(seethru.LightField(views))


def make_lens_array_job():
    views, original = quantize_with_copy(
        simulation.pick_up([simulation.Plane(simulation.subject(), 45), simulation.tree()]).views
    )
    return views, original, lambda: seethru.reveal(seethru.LightField(views, simulation.PAPER_ARRAY)).image


def make_sequence_job(obstruction, call):
    frames, original = quantize_with_copy(simulation.handheld_sweep(obstruction, shape=(96, 128), frames=3).frames)
    return frames, original, lambda: call(frames)


JOBS = {
    "separate": make_glass_job,
    "cyclic": partial(make_glass_job, method="cyclic"),
    "refocus": partial(make_grid_job, partial(seethru.refocus, disparity=0.3)),
    "disparity": partial(make_grid_job, seethru.estimate_disparity),
    "reveal": partial(make_grid_job, lambda field: seethru.reveal(field).image),
    "lens array": make_lens_array_job,
    "fence sweep": partial(
        make_sequence_job, "fence", lambda frames: seethru.reveal(seethru.LightField.from_sweep(frames)).image
    ),
    "window sweep": partial(
        make_sequence_job, "reflection", lambda frames: seethru.separate(frames, capture="moving").layers
    ),
}


def run_in_forked_child(call):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(call()), daemon=True)
    child.start()
    sender.close()
    try:
        assert receiver.poll(TIMEOUT_SECONDS), "the child process timed out"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_result_is_independent_of_threads_and_forks(job, monkeypatch):
    pixels, original, call = JOBS[job]()
    monkeypatch.setenv("SEETHRU_THREADS", "1")
    expected = call()
    monkeypatch.setenv("SEETHRU_THREADS", "3")
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: call(), range(2)))
    if "fork" in multiprocessing.get_all_start_methods():
        results.append(run_in_forked_child(call))
    for result in results:
        np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(pixels, original)


@requires_fork
@pytest.mark.parametrize("thread_count", ["1", "2"])
def test_fork_waits_until_work_items_release_their_locks(monkeypatch, thread_count):
    monkeypatch.setenv("SEETHRU_THREADS", thread_count)
    library_lock = threading.Lock()
    started, forked = threading.Event(), threading.Event()

    def call_library(_):
        with library_lock:
            started.set()
            np.sort(np.random.default_rng(0).random(200_000))

    def run_until_forked():
        while not forked.is_set():
            map_threads(call_library, range(4))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run_until_forked)
        try:
            assert started.wait(TIMEOUT_SECONDS)
            assert not any(run_in_forked_child(library_lock.locked) for _ in range(5))
        finally:
            forked.set()


@requires_fork
def test_fork_waits_for_decorated_function():
    library_lock, started = threading.Lock(), threading.Event()

    @block_forks
    def call_library():
        with library_lock:
            started.set()
            threading.Event().wait(0.3)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(call_library)
        assert started.wait(TIMEOUT_SECONDS)
        assert not run_in_forked_child(library_lock.locked)


@requires_fork
def test_fork_does_not_wait_for_blocked_progress_callback():
    started, forked = threading.Event(), threading.Event()

    def wait_for_fork(stage, fraction):
        started.set()
        assert forked.wait(TIMEOUT_SECONDS)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(block_forks(resolve_progress_callback(wait_for_fork)), "stage", 0.0)
        assert started.wait(TIMEOUT_SECONDS)
        assert run_in_forked_child(lambda: True)
        forked.set()
        future.result()


@requires_fork
def test_progress_reported_under_a_lock_does_not_stall_fork(monkeypatch):
    monkeypatch.setenv("SEETHRU_THREADS", "2")
    lock, started = threading.Lock(), threading.Event()
    report_progress = resolve_progress_callback(lambda *_: (started.set(), time.sleep(0.1)))

    def process_item(_):
        with lock:
            report_progress("stage", 0.0)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(map_threads, process_item, range(4))
        assert started.wait(TIMEOUT_SECONDS)
        start_time = time.monotonic()
        assert run_in_forked_child(lambda: True)
        assert time.monotonic() - start_time < TIMEOUT_SECONDS


@requires_fork
def test_work_items_can_fork_concurrently():
    # Libraries that other tests import add fork hooks with locks, behind which the second thread would wait.
    script = """
import os, threading
from seethru._core.threads import map_threads

barrier = threading.Barrier(2)

def fork_child(_):
    barrier.wait()
    if not (process_id := os.fork()):
        os._exit(sum(map_threads(abs, [-1, -2])))
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])

print(map_threads(fork_child, range(2)))
"""
    environment = os.environ | {"SEETHRU_THREADS": "2"}
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, timeout=TIMEOUT_SECONDS, text=True
    )
    assert output.strip() == "[3, 3]"
