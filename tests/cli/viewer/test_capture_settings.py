"""Which settings survive a change of the file list, and which inputs the list gives."""

from pathlib import Path

import pytest

from seethru._cli.viewer.capture_settings import CaptureSettings
from seethru._cli.viewer.files import FileSignature, InputFiles
from seethru._cli.viewer.models import EditRequest, OptionsForm
from seethru._cli.viewer.uploads import UploadStore
from seethru._core.errors import InputError


def make_signatures(names, modified_ns=0):
    return frozenset(FileSignature(Path(name), 1, modified_ns) for name in names)


def make_input_files(tmp_path, local_names, uploaded_names=()):
    """List the top-level paths of `local_names`, as the command line gives them, and then add the uploads."""
    local_directory = tmp_path / "local"
    top_level_paths = dict.fromkeys(local_directory / Path(name).parts[0] for name in local_names)
    files = InputFiles(UploadStore(tmp_path), top_level_paths, {})
    for path in [*map(local_directory.joinpath, local_names), *map(files.resolve_path, uploaded_names)]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    for name in uploaded_names:
        files.add_path("capture", Path(name))
    return files


def test_option_expires_with_the_last_file_for_which_it_was_set():
    settings = CaptureSettings(OptionsForm(focal_mm=35))
    settings.set_files(make_signatures("ab"))
    capture_id = settings.capture_id
    settings.update_options({"obstruction": "reflection"})
    settings.set_files(make_signatures("bcd"))
    settings.update_options({"capture": "fixed"})
    assert dict(settings.options) == dict(OptionsForm(focal_mm=35, obstruction="reflection", capture="fixed"))
    assert settings.capture_id == capture_id

    settings.set_files(make_signatures("cd"))
    assert dict(settings.options) == dict(OptionsForm(capture="fixed"))
    assert settings.capture_id != capture_id


@pytest.mark.parametrize(("frame_path", "expected_strength"), [(Path("a"), 0.5), (Path("b"), 1), (None, 1)])
def test_edits_expire_when_their_file_is_replaced(frame_path, expected_strength):
    settings = CaptureSettings(OptionsForm())
    settings.set_files(make_signatures("ab"))
    settings.get_history("frame", frame_path, (4, 4)).apply_edit(EditRequest(strength=0.5))
    settings.set_files(make_signatures("a") | make_signatures("b", modified_ns=1))
    assert settings.has_edits == (expected_strength != 1)
    assert settings.get_history("frame", frame_path, (4, 4)).current.strength == expected_strength


@pytest.mark.parametrize(
    ("local_names", "uploaded_names"),
    [
        (["trip/2.png", "trip/10.png"], ["1.png"]),
        ([], ["trip/2.png", "trip/10.png", "1.png"]),
        (["trip/2.png"], ["more/10.png", "more/1.png"]),
    ],
)
def test_added_photos_join_those_of_a_directory(tmp_path, local_names, uploaded_names):
    files = make_input_files(tmp_path, local_names, uploaded_names)
    assert [path.name for path in files.get_input_paths()] == ["1.png", "2.png", "10.png"]


def test_directories_of_views_stay_separate(tmp_path):
    names = [f"{angle}/{row}_{column}.png" for angle in "ab" for row in range(2) for column in range(3)]
    assert make_input_files(tmp_path, [], names).get_input_paths() == [Path("a"), Path("b")]


def test_photo_cannot_join_directory_with_rig_file(tmp_path):
    files = make_input_files(tmp_path, [], ["views/0.png", "views/rig.json", "extra.png"])
    with pytest.raises(InputError) as error:
        files.get_input_paths()
    assert files.find_named_files(str(error.value)) == [Path("views"), Path("extra.png")]


def test_error_names_only_whole_file_names(tmp_path):
    files = make_input_files(tmp_path, [], ["photos/shot 1.png", "photos/1.png", "photos/11.png"])
    assert files.find_named_files("of three photos, shot 1.png is empty") == [Path("photos/shot 1.png")]
