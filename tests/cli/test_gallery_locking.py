"""Concurrent changes to one gallery file."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from helpers.command_files import list_file_names, quantize_to_uint8, save_image

from seethru import Gallery
from seethru._cli.commands.gallery import EnrollmentOptions, add_to_gallery
from seethru._io import writing
from seethru._io.writing import lock_file
from seethru.simulation import PAPER_ARRAY, subject


def test_concurrent_enrollments_are_all_saved(tmp_path):
    Gallery.train({"first": [subject("face")]}, z_mm=45, array=PAPER_ARRAY).save(file := tmp_path / "a.gallery")
    start_barrier = threading.Barrier(2)

    def add_sample(name):
        photo = save_image(tmp_path / f"{name}.png", quantize_to_uint8(subject(name)))
        add_to_gallery(
            file,
            [photo],
            name,
            EnrollmentOptions(photos=True),
            progress=lambda _, fraction: fraction or start_barrier.wait(60),
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add_sample, ["cat face", "profile"]))
    assert set(Gallery.load(file).names) == {"first", "cat face", "profile"}
    assert list_file_names(tmp_path) == {"a.gallery", "cat face.png", "profile.png"}


def test_lock_of_a_killed_process_is_released(tmp_path, monkeypatch):
    script = (
        "import os, pathlib, sys; from seethru._io.writing import lock_file\n"
        "with lock_file(pathlib.Path(sys.argv[1])): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.gallery"], check=True)
    assert list_file_names(tmp_path) == {".a.gallery.lock"}
    monkeypatch.setattr(writing, "_LOCK_TIMEOUT_SECONDS", 30)
    with lock_file(tmp_path / "a.gallery"):
        pass
    assert not list_file_names(tmp_path)
