"""Writing CSV tables."""

import csv

from seethru._io.writing import write_csv


def test_text_cells_are_escaped_against_formula_injection(tmp_path):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\N{FULLWIDTH EQUALS SIGN}1"]
    write_csv(tmp_path / "t.csv", [*({"name": name} for name in formulas), {"name": 'a;=1,"b"', "=n": -2.5}])
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["name", "'=n"], *([f"'{name}", ""] for name in formulas), ['a;=1,"b"', "-2.5"]]
