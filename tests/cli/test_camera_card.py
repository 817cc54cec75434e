"""`seethru batch clear` on a flat directory: grouping, collecting, and resuming around a user's edits."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers.camera_cards import format_rating_xmp, make_burst, make_texture, save_photo
from helpers.command_files import list_file_names, read_report
from PIL import ExifTags, Image

from seethru import read_light_field
from seethru._io.metadata import read_capture_time
from seethru._io.writing import _compute_owner_hash

pytestmark = pytest.mark.usefixtures("in_process_executor")


def save_polarizer_pair(directory, first_number, seed):
    scene, reflection = make_texture(seed), make_texture(seed + 1)
    for number, strength in enumerate((0.1, 0.4), first_number):
        pixels = np.uint8(255 * (0.6 * scene + strength * reflection))
        save_photo(directory / f"IMG_{number}.jpg", pixels, seconds=number, rating=number)


@pytest.fixture
def card(tmp_path):
    save_polarizer_pair(tmp_path / "card", 1, seed=0)
    save_polarizer_pair(tmp_path / "card", 3, seed=2)
    save_photo(tmp_path / "card" / "IMG_5.jpg", make_burst(5)[0], seconds=5)
    (tmp_path / "card" / "IMG_1.AAE").touch()
    return tmp_path / "card"


@pytest.mark.slow
def test_collected_images_have_the_name_and_metadata_of_their_reference(command, card):
    (card / "IMG_4.xmp").write_bytes(format_rating_xmp(5))
    options = ["--collect", card / "finished", "--reference", 1, "--format", "jpeg"]
    output = command("batch", "clear", card, "-o", card / "out", *options).out
    assert list_file_names(card / "out") == {"IMG_1", "IMG_3", "summary.csv"}
    assert "Skipped 1 lone photo, which matches no other: IMG_5.jpg" in output
    assert output.splitlines()[1].split()[:3] == ["IMG_1", "done", read_report(card / "out/IMG_1")["result"]["trust"]]
    for number, xmp_rating in ((2, 2), (4, 5)):
        with Image.open(card / "finished" / f"IMG_{number}.jpg") as image:
            exif = image.getexif()
            assert exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] == f"2026:05:01 12:00:0{number}"
            assert exif[ExifTags.Base.Rating] == number
            assert f'Rating="{xmp_rating}"'.encode() in image.info["xmp"]
    document = json.loads(command("batch", "clear", card, "-o", card / "again", "--json").out)
    assert [row["scene"] for row in document["scenes"]] == ["IMG_1", "IMG_3"]
    assert document["lone_photos"] == [str(card / "IMG_5.jpg")]


def test_sweep_has_the_metadata_of_its_middle_frame(tmp_path):
    for index, photo in enumerate(make_burst(0)):
        save_photo(tmp_path / f"{index}.jpg", photo, seconds=index)
    _, seconds = read_capture_time(read_light_field(tmp_path, layout="sweep").encoding.exif)
    assert seconds % 60 == 1


def test_collecting_among_the_photos_replaces_none_and_keeps_edits(command, card, output_directory):
    originals = {path: path.read_bytes() for path in card.iterdir()}
    arguments = ["batch", "clear", card, "-o", output_directory, "--collect", card, "--format", "jpeg"]
    command(*arguments)
    collected_path = card / "IMG_1-clear.jpg"
    collected_path.write_bytes(b"edited")
    assert "2 skipped" in command(*arguments).out
    assert collected_path.read_bytes() == b"edited"
    command(*arguments, "--force")
    assert collected_path.read_bytes() == (output_directory / "IMG_1" / "clear.jpg").read_bytes()
    assert all(path.read_bytes() == content for path, content in originals.items())


def test_equal_reference_names_are_collected_separately(command, tmp_path, output_directory):
    save_polarizer_pair(tmp_path / "days" / "a", 1, seed=0)
    shutil.copytree(tmp_path / "days" / "a", tmp_path / "days" / "b")
    command("batch", "clear", tmp_path / "days", "-o", output_directory, "--collect", tmp_path / "all")
    assert {path.name for path in (tmp_path / "all").glob("*.png")} == {"a-IMG_1.png", "b-IMG_1.png"}


def test_resuming_keeps_an_edited_summary_and_removes_abandoned_staging(command, card, output_directory):
    arguments = ["batch", "clear", card, "-o", output_directory]
    command(*arguments)
    summary_path = output_directory / "summary.csv"
    summary_path.write_bytes(b"\xef\xbb\xbf" + summary_path.read_bytes().replace(b"\r\n", b"\n"))
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as exited_process:
        pass
    for directory, name, owner_hash in (
        (output_directory, "removed-scene", _compute_owner_hash("removed-scene")),
        (output_directory / "IMG_1", "IMG_1", _compute_owner_hash("IMG_1")),
        (output_directory, "IMG_3", "0" * 12),
    ):
        (directory / f".{name}.partial-{exited_process.pid}-{owner_hash}-01234567" / "new").mkdir(parents=True)
    assert "2 skipped" in command(*arguments).out
    assert list_file_names(output_directory) == {"IMG_1", "IMG_3", "summary.csv"}
    assert not list(output_directory.glob("*/.*"))

    for number, edit in enumerate([lambda text: text.replace(b"skipped", b"approved"), lambda _: b"\xff;\0"], 1):
        summary_path.write_bytes(edited := edit(summary_path.read_bytes()))
        captured = command(*arguments)
        assert "2 skipped" in captured.out
        assert f"summary-edited-{number}.csv" in captured.err
        assert (output_directory / f"summary-edited-{number}.csv").read_bytes() == edited


def test_directory_of_lone_photos_is_an_error(command, tmp_path, output_directory):
    for seed in range(2):
        save_photo(tmp_path / "card" / f"{seed}.jpg", make_burst(seed)[0])
    assert "none of its 2 photos" in command.expect_error("batch", "clear", tmp_path / "card", output=output_directory)


def test_soft_mask_named_by_only_is_not_read_as_a_photo(command, tmp_path, output_directory):
    save_polarizer_pair(tmp_path / "photos", 1, seed=0)
    mask = save_photo(tmp_path / "photos" / "weights.png", np.uint8(255 * make_texture(7)[..., 0]))
    command("clear", tmp_path / "photos", "--only", mask, "-o", output_directory)
    assert read_report(output_directory)["result"]["capture"] == "fixed"
