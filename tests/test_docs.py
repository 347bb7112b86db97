"""The manual's tables are those of the result files."""

import json

import pytest

from results.make import TABLE, main, stale_pages
from tests.support.runs import ROOT


def test_the_manual_shows_each_result_as_its_file_has_it():
    assert not list(stale_pages(ROOT))
    shown = {found[2] for page in (ROOT / "docs").rglob("*.md") for found in TABLE.finditer(page.read_text("utf-8"))}
    assert shown == {file.stem for file in (ROOT / "results").glob("*.py")} - {"make"}


def test_a_table_has_the_mean_and_range_of_its_seeds_and_an_edited_one_is_stale(tmp_path):
    values = {("A", "x"): [0.1, 0.6, 0.2], ("B", "y"): [0.5, 0.5, 0.5]}
    cells = [{"row": row, "column": column, "value": one} for (row, column), each in values.items() for one in each]
    result = {"commits": ["abc"], "host": "a CPU", "cpu_minutes": 2.0, "seeds": [1, 2, 3], "format": ".0%"}
    (tmp_path / "results").mkdir()
    (tmp_path / "results/mine.json").write_text(json.dumps(result | {"cells": cells}))
    (page := tmp_path / "README.md").write_text("Before\n<!-- results: mine -->\nOld\n<!-- end -->\nAfter")
    text = stale_pages(tmp_path)[page]
    assert "| A | 30% (10 to 60) |  |\n| B |  | 50% |" in text
    assert text.startswith("Before") and text.endswith("After") and "Old" not in text
    for written, stale in ((text, {}), (text.replace("30%", "31%"), {page: text})):
        page.write_text(written, encoding="utf-8")
        assert stale_pages(tmp_path) == stale


def test_missing_data_and_options_that_would_change_a_result_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="Set DATA to a folder that holds puzzles/cd3_test"):
        main(["--only", "puzzles"])
    with pytest.raises(SystemExit):
        main(["--launcher", "max_steps=2"])
    assert "max_steps=2 is not an option of Hydra's launcher" in capsys.readouterr().err
