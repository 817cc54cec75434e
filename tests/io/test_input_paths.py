"""Resolving directories, wildcards and file lists to ordered input files."""

from pathlib import Path

import pytest

from seethru import InputError
from seethru._io.image_reader import resolve_input_paths
from seethru._io.paths import list_subdirectories
from seethru._io.writing import stage_directory


def create_empty_files(directory, names):
    directory.mkdir(exist_ok=True)
    for name in names.split():
        (directory / name).touch()
    return [directory / name for name in names.split()]


def join_stems(paths):
    return " ".join(path.stem for path in paths)


@pytest.mark.parametrize(
    ("template", "numbers"),
    [
        ("f{}.png", (1, 10, 11, 2)),  # by code point
        ("f{}.png", (10, 11, 1, 2)),  # ignoring punctuation, as in en_US
        ("f{}_a.png", (10, 11, 1, 2)),
        ("f{}_a.png", (1, 10, 11, 2)),  # with punctuation before digits, as in ICU
        ("shot{}/a.png", (1, 10, 11, 2)),
    ],
)
def test_shell_order_is_replaced_by_natural_order(template, numbers):
    assert resolve_input_paths(map(template.format, numbers)) == [
        Path(template.format(number)) for number in sorted(numbers)
    ]


@pytest.mark.parametrize("order", ["3 2 1", "2 1 10", "10 9", "0 135 45 90"])
def test_intentional_order_is_preserved(order):
    assert join_stems(resolve_input_paths(f"{number}.png" for number in order.split())) == order


def test_sequence_with_nonconsecutive_numbers_is_sorted_naturally():
    assert join_stems(resolve_input_paths(["10.png", "15.png", "5.png"], is_sequence=True)) == "5 10 15"


def test_wildcard_is_expanded_unless_it_names_an_existing_file(tmp_path):
    create_empty_files(directory := tmp_path / "trip [2024]", "10.png 9.png ._9.png [9].png notes.txt")
    assert join_stems(resolve_input_paths([directory / "*.png"])) == "9 10 [9]"
    assert join_stems(resolve_input_paths([directory / "[9].png"])) == "[9]"
    with pytest.raises(InputError, match=r"no file matches .*\*\.jpg"):
        resolve_input_paths([directory / "*.jpg"])


def test_earlier_results_are_read_only_when_selected_explicitly(tmp_path):
    input_paths = create_empty_files(tmp_path, "a.png b.png")
    with stage_directory(tmp_path) as staged_directory:
        create_empty_files(staged_directory, "layer-1.png layer-2.png")
    for inputs in ([tmp_path], [tmp_path / "*.png"], sorted(tmp_path.glob("*.png"))):
        assert resolve_input_paths(inputs) == input_paths
    for selected_paths in ([*input_paths, tmp_path / "layer-1.png"], sorted(tmp_path.glob("layer-*"))):
        assert resolve_input_paths(selected_paths) == selected_paths


def test_output_directory_is_not_an_input(tmp_path):
    create_empty_files(tmp_path / "first", "a.png")
    create_empty_files(tmp_path / "out", "layer-1.png summary.png")
    (tmp_path / "out" / "report.json").write_text('{"seethru": "0.1.0", "files": ["layer-1.png", "summary.png"]}')
    assert list_subdirectories(tmp_path) == [tmp_path / "first"]
    with pytest.raises(InputError, match="only seethru's own results"):
        resolve_input_paths([tmp_path / "out"])
