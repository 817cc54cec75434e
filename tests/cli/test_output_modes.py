"""The grade, `--json`, `--quiet` and completion; and `Result.save`, which writes what the commands write."""

import json
from io import BytesIO

import numpy as np
import pytest
from helpers.command_files import list_file_names, read_report
from PIL import Image

import seethru


def test_command_prints_the_grade(command, photo_paths, output_directory):
    output = command("clear", *photo_paths, "-o", output_directory).out
    assert f"Grade: {read_report(output_directory)['result']['trust']}" in output.splitlines()


def test_json_prints_the_report_and_nothing_else(command, photo_paths, output_directory):
    document = json.loads(command("--json", "clear", *photo_paths, "-o", output_directory).out)
    assert document.items() >= read_report(output_directory).items()
    assert document["output"] == str(output_directory)


def test_json_describes_a_job_without_a_report(command, view_directory, tmp_path):
    document = json.loads(command("convert", view_directory, "-o", tmp_path / "views.npy", "--json").out)
    assert (document["job"], document["output"]) == ("convert", str(tmp_path / "views.npy"))


def test_quiet_prints_only_errors(command, photo_paths, output_directory):
    assert tuple(command("clear", *photo_paths, "-o", output_directory, "--quiet")) == ("", "")
    assert "--force" in command("clear", *photo_paths, "-o", output_directory, "-q", status=1).err


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_script_lists_commands_and_options(command, shell):
    script = command("completion", shell).out
    assert all(word in script for word in ("reveal", "keep-aligned", "collect", "quiet"))


@pytest.mark.parametrize("name", ["clean.mp4", "clean.MOV"])
def test_file_name_is_not_created_as_a_directory(command, photo_paths, tmp_path, name):
    assert "directory" in command.expect_error("clear", *photo_paths, output=tmp_path / name)


@pytest.mark.parametrize("job", ["clear", "separate", "reveal", "disparity"])
def test_save_writes_what_the_command_writes(command, photo_paths, view_directory, output_directory, tmp_path, job):
    if job in ("clear", "separate"):
        inputs, result = photo_paths, getattr(seethru, job)(photo_paths)
    else:
        function = seethru.reveal if job == "reveal" else seethru.estimate_depth
        inputs, result = [view_directory], function(seethru.read_light_field(view_directory))
    command(job, *inputs, "-o", output_directory)
    paths = result.save(tmp_path / "saved")
    assert {path.name for path in paths} == list_file_names(output_directory) == list_file_names(tmp_path / "saved")
    for path in paths:
        assert path.name == "report.json" or path.read_bytes() == (output_directory / path.name).read_bytes()
    assert read_report(tmp_path / "saved")["result"].items() <= read_report(output_directory)["result"].items()


def test_save_replaces_results_only_with_force_and_never_an_input(photo_paths, tmp_path):
    paths = [photo_paths[0].rename(tmp_path / "clear.png"), photo_paths[1]]
    cleared = seethru.clear(paths)
    with pytest.raises(seethru.OutputError, match="among the inputs"):
        cleared.save(tmp_path, force=True)
    cleared.save(tmp_path / "saved")
    with pytest.raises(seethru.OutputError, match="force"):
        cleared.save(tmp_path / "saved")
    cleared.save(tmp_path / "saved", format="tiff", force=True)
    assert {path.name for path in (tmp_path / "saved").glob("clear.*")} == {"clear.tif"}


def test_written_layers_can_be_saved_elsewhere(photo_paths, tmp_path):
    written = seethru.separate_to_files(photo_paths, tmp_path / "layers")
    names = {path.name for path in written.save(tmp_path / "saved")}
    assert names == {"layer-1.png", "layer-2.png", "mixing.json", "summary.png", "report.json"}


@pytest.mark.parametrize("shape", [(3, 9, 30, 40), (1, 60, 30, 40, 3)])
def test_dim_light_field_is_visible_in_a_notebook(shape):
    views = np.random.default_rng(0).integers(1000, 1100, shape, np.uint16)
    image = np.asarray(Image.open(BytesIO(seethru.LightField(views)._repr_png_())))
    assert image[:300, :400].std() > 30
    assert image[:200, 420:600].std() > 20
