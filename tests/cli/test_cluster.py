"""Batches on a real Dask scheduler and two worker processes, all on loopback."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from helpers.command_files import list_file_names, make_glass_photos, save_photos, wait_until

from seethru._cli.batch import executors

distributed = pytest.importorskip("distributed")

# Dask's own commands would also open a fixed HTTP port, which may be in use.
NODE_SCRIPT = """
import asyncio, sys, distributed
kind, file, scratch = sys.argv[1:]
async def serve():
    options = {"Scheduler": {"port": 0}, "Worker": {"nthreads": 1, "local_directory": scratch}}[kind]
    local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    async with getattr(distributed, kind)(scheduler_file=file, **local, **options) as node:
        await node.finished()
asyncio.run(serve())
"""


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address and the workers' processes."""
    file = tmp_path / "scheduler.json"
    with ExitStack() as stack:
        processes = []
        for kind in ("Scheduler", "Worker", "Worker"):
            arguments = [sys.executable, "-c", NODE_SCRIPT, kind, file, tmp_path]
            processes.append(stack.enter_context(subprocess.Popen(arguments, stderr=subprocess.DEVNULL)))
            stack.callback(processes[-1].kill)
        with distributed.Client(scheduler_file=str(file), set_as_default=False, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
        yield json.loads(file.read_text())["address"], processes[1:]


@pytest.mark.slow
def test_cluster_that_loses_a_worker_matches_local_results(command, cluster, tmp_path, output_directory, monkeypatch):
    address, workers = cluster
    scenes = {f"s{number}" for number in range(24)}
    for name in scenes:
        save_photos(tmp_path / "scenes" / name, make_glass_photos().photos)
    (tmp_path / "scenes" / "bad").mkdir()
    monkeypatch.chdir(tmp_path)  # the workers have another working directory, so relative paths must not reach them

    def kill_worker_during_scene():
        wait_until(
            lambda: (
                any(output_directory.glob("s[0-9]*")) and any(output_directory.glob(f".s*.partial-{workers[0].pid}-*"))
            )
        )
        workers[0].kill()
        return len(list(output_directory.glob("s[0-9]*")))

    with ThreadPoolExecutor() as pool:
        completed_count_at_kill = pool.submit(kill_worker_during_scene)
        captured = command("batch", "separate", "scenes", "-o", "out", "--scheduler", address, status=1)
    assert completed_count_at_kill.result() < len(scenes)
    assert "24 done, 0 skipped as already finished, 1 failed" in captured.out
    assert {name for name in list_file_names(output_directory) if not name.startswith(".")} == scenes | {"summary.csv"}
    command("separate", "scenes/s0", "-o", "single")
    expected = (tmp_path / "single" / "layer-1.png").read_bytes()
    assert all((output_directory / name / "layer-1.png").read_bytes() == expected for name in scenes)


def test_unreachable_scheduler_is_reported_in_one_line(command, photo_paths, output_directory, monkeypatch):
    monkeypatch.setattr(executors, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        assert address in command.expect_error(
            "batch", "separate", photo_paths[0].parent, "--scheduler", address, output=output_directory
        )


def test_missing_cluster_extra_names_its_install_command(command, photo_paths, output_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "[cluster]" in command.expect_error(
        "batch", "separate", photo_paths[0].parent, "--scheduler", "x", output=output_directory
    )


def test_lost_scheduler_is_reported_in_one_line(photo_paths, tmp_path, output_directory):
    file = tmp_path / "scheduler.json"
    script = "from seethru._cli import main; from seethru._cli.batch import executors\n"
    script += "executors._CONNECT_TIMEOUT_SECONDS = 3; main.main()"
    node_arguments = [sys.executable, "-c", NODE_SCRIPT, "Scheduler", file, tmp_path]
    with ExitStack() as stack:
        scheduler = stack.enter_context(subprocess.Popen(node_arguments, stderr=subprocess.DEVNULL))
        stack.callback(scheduler.kill)
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        arguments = ["batch", "separate", photo_paths[0].parent, "-o", output_directory, "--scheduler", address]
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        batch = stack.enter_context(subprocess.Popen([sys.executable, "-c", script, *arguments], **options))
        stack.callback(batch.kill)
        assert any("waiting for workers" in line for line in batch.stderr)
        scheduler.kill()
        (line,) = [line for line in batch.stderr if "running scenes" not in line]
        assert batch.wait() == 1
    assert f"lost the connection to the Dask scheduler at {address}" in line
