"""`simulate`, `gallery`, `recognize` and `reproduce`, chained as a user would."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from helpers.lens_array_scenes import ARRAY, ENROLLED_NAMES

from seethru import Gallery, LensArray, read_light_field
from seethru._cli.main import run_command_line
from seethru._cli.reproduce import hara
from seethru._cli.reproduce.lee_trial import Trial, create_pickup_setup
from seethru._cli.reproduce.plotting import CIIR_LABEL, FigureWriter, average_psnrs
from seethru._io.image_writer import write_image
from seethru.simulation import subject

RIG = "--grid 18x18 --pitch-mm 1.8 --gap-mm 5"


@pytest.fixture
def run_line(tmp_path, monkeypatch, capsys):
    """Run a command line in a directory that holds photos/<name>/1.png, and return its stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    for name in ENROLLED_NAMES:
        write_image(f"photos/{name.split()[0]}/1.png", subject(name))

    def run(line, status=0):
        actual_status = run_command_line(line.split())
        text = "".join(capsys.readouterr())
        assert actual_status == status, text
        return text

    return run


def test_gallery_from_photos_recognizes_a_simulated_capture(run_line):
    run_line(f"gallery build photos --photos {RIG} --pixels 24 --z-mm 60 -o known.gallery")
    run_line(f"simulate photos/cat/1.png {RIG} --pixels 24 --z-mm 63 --occluder-mm 25 --noise 0.01 -o scene")
    assert read_light_field("scene/capture.png").geometry == ARRAY
    text = run_line(
        "recognize scene/capture.png --layout elemental --rig scene/rig.json --gallery known.gallery -o out"
    )
    assert "is 'cat'" in text
    assert json.loads(Path("out/report.json").read_text())["result"]["z_mm"] == pytest.approx(63, abs=1)
    assert next(csv.DictReader(Path("out/scores.csv").read_text().splitlines()))["name"] == "cat"

    run_line("gallery add known.gallery scene/clear.png --name cat")
    run_line("gallery add known.gallery photos --photos")
    assert Gallery.load("known.gallery").counts == {"cat": 3, "coffee": 2, "face": 2}
    assert "    3  cat\n" in run_line("gallery list known.gallery")


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("gallery build photos -o out", "--photos"),
        ("gallery build photos/cat --photos -o out", "for each name"),
        ("gallery build photos --photos --layout elemental -o out", "--layout"),
        ("gallery list photos/cat/1.png", "not a gallery"),
        ("simulate --occluder hedge -o out", "tree, leaves, fence"),
        ("simulate --occluder photos/cat/1.png -o out", "hide everything"),
        ("simulate --occluder-mm 50 -o out", "less than"),
        ("reproduce --faces photos/cat -o out", "at least 3"),
        ("reproduce --paper hara --z-mm 50 -o out", "--z-mm does not apply"),
        ("reproduce --occluder-mm 40 --test-z-mm 35 45 -o out", "less than"),
        ("reproduce --gap-mm 15 -o out", "at least 22.5"),
        ("reproduce --noise nan -o out", "from 0 to 1"),
    ],
)
def test_invalid_command_reports_the_cause_and_writes_nothing(run_line, line, expected_text):
    assert expected_text in run_line(line, status=1)
    assert not Path("out").exists()


def test_gallery_remove_changes_the_file_only_if_every_name_is_removable(run_line):
    run_line(f"gallery build photos --photos {RIG} --pixels 12 -o known.gallery")
    content = Path("known.gallery").read_bytes()
    assert "did you mean 'coffee'" in run_line("gallery remove known.gallery cat cofee", status=1)
    assert "at least one" in run_line("gallery remove known.gallery cat coffee face", status=1)
    assert Path("known.gallery").read_bytes() == content
    assert "Removed 'cat', 'face'" in run_line("gallery remove known.gallery cat face cat")
    assert Gallery.load("known.gallery").counts == {"coffee": 1}


@pytest.mark.slow
def test_reproduce_runs_each_paper_alone_with_the_requested_setup(run_line, monkeypatch):
    def read_result():
        tables = {path.stem for path in Path("out").glob("*.csv")}
        for suffix in ("png", "svg", "pdf"):
            assert tables <= {path.stem for path in Path("out").glob(f"*.{suffix}")}
        return json.loads(Path("out/report.json").read_text())["result"], len(tables)

    setup = "--grid 8x9 --pitch-mm 4 --gap-mm 6 --z-mm 90 --occluder-mm 30 --test-z-mm 90 100 --noise 0.002 --seed 1"
    run_line(f"reproduce --paper lee --faces photos {setup} -o out")
    result, table_count = read_result()
    assert (table_count, result["trust"]) == (4, "good")
    assert result["after_db"] > result["before_db"] + 5
    assert result["match_peak"] > 0.9 > result["stranger_peak"]
    comparison = Path("out/papers.md").read_text()
    assert f"| 36.81 dB | {result['after_db']:.2f} dB |" in comparison
    assert "8 x 9 pinholes at 4 mm" in comparison
    rows = csv.DictReader(Path("out/lee-psnr-depth.csv").read_text().splitlines())
    assert [float(row["Object's distance (mm)"]) for row in rows] == [90, 100]

    monkeypatch.setattr(hara, "_IMAGE_SHAPE", (96, 96))
    run_line("reproduce --paper hara -o out --force")
    result, table_count = read_result()
    assert (table_count, list(Path("out").glob("lee-*"))) == (3, [])
    assert min(result["four_layers_db"], result["nearly_singular_db"]) > 25 > result["four_mixtures_db"]


def test_trial_depends_on_seed_and_has_requested_noise():
    def simulate_views(noise_std, seed):
        defaults = dict.fromkeys(["pixels_per_lens", "z_mm", "occluder_z_mm", "test_distances_mm"])
        array = LensArray(lenses=(6, 6), pitch_mm=5, gap_mm=3)
        setup = create_pickup_setup(array, **defaults, noise_std=noise_std, seed=seed)
        return Trial(setup, np.full((8, 8), 0.5), setup.z_mm, 0).field.views / 255

    clean, noisy = simulate_views(0, 1), simulate_views(0.02, 1)
    assert (noisy - clean)[clean > 0.1].std() == pytest.approx(0.02, rel=0.1)
    np.testing.assert_array_equal(noisy, simulate_views(0.02, 1))
    assert (clean != simulate_views(0, 2)).any()


def test_capped_psnr_is_marked_in_figure_and_table(tmp_path):
    rows = {1: {CIIR_LABEL: average_psnrs([20, 30])}, 2: {CIIR_LABEL: average_psnrs([60, np.inf])}}
    FigureWriter(tmp_path, "lee", "").plot_psnr_curves("curve", "", "x", rows, {})
    _, *table = csv.reader((tmp_path / "lee-curve.csv").read_text().splitlines())
    assert np.array(table, float).tolist() == [[1, 25, 0], [2, 65, 1]]
    assert "Lower bound" in (tmp_path / "lee-curve.svg").read_text("utf-8")
    assert rows[2][CIIR_LABEL].format_value(1) == "at least 65.0 dB"
