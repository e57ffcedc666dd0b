"""`splatlabel compare`."""

import re

import pytest

from tests.support.report_fixtures import ScanRecordFactory, write_files


def parse_tables(text):
    """Return each printed table's cells by row title, by the table's title."""
    tables = ([re.split(r"  +", line) for line in block.splitlines()] for block in text.split("\n\n")[1:])
    return {header[0]: {title: cells for title, *cells in rows} for header, *rows in tables}


def test_shows_differing_settings_scores_times_and_pictures(cli, tiny_output, labelled_output, tmp_path):
    result = cli("compare", tiny_output.root, labelled_output.root, "--page", tmp_path / "page.html")
    assert result.exit_code == 0, result.err
    rows = parse_tables(result.out)[tiny_output.segment]
    assert rows["fit.steps"] == ["10", "200"]
    assert "fit.image_size" not in rows
    first_mm, second_mm = (
        output.scores["laser"]["candidates"]["splat"]["l1_mm"] for output in (tiny_output, labelled_output)
    )
    assert rows["laser.splat_l1_mm"] == [f"{first_mm:.1f}", f"{second_mm:.1f}", f"{second_mm / first_mm:.2f}"]
    assert float(rows["fit time (s)"][1]) == pytest.approx(labelled_output.read_record("fit")["seconds"], abs=0.06)
    page_text = (tmp_path / "page.html").read_text()
    assert "fit.steps" in page_text
    assert page_text.count("data:image/jpeg") == 2 * 8


def test_pairs_scans_by_id_and_gives_medians(cli, tiny_output, tmp_path):
    factory = ScanRecordFactory(tiny_output)
    for store, errors_mm in {"a": {"x": 1, "y": 3, "z": 9, "extra": 1}, "b": {"x": 3, "y": 5}, "c": {"w": 1}}.items():
        for segment, error_mm in errors_mm.items():
            write_files(tmp_path / store, factory.create_labelled_scan(segment, median_error_mm=error_mm))
    write_files(tmp_path / "b", factory.create_outcome("z", "failed", "fit", "out of memory"))
    result = cli("compare", tmp_path / "a", tmp_path / "b")
    tables = parse_tables(result.out)
    assert "only it has: 1" in result.out.splitlines()[0]
    assert list(tables) == ["x", "y", "z", "median of 2 scans"]
    assert tables["z"]["state"] == ["sound", "failed at fit"]
    assert tables["median of 2 scans"]["held_out_lidar.splat_median_mm"] == ["2.0", "4.0", "2.00"]
    assert list(parse_tables(cli("compare", tmp_path / "a", tmp_path / "b", "--segment=y").out)) == ["y"]
    cli("compare", tmp_path / "a", tmp_path / "b", "--segment=extra").assert_input_error("extra is not in")
    cli("compare", tmp_path / "a", tmp_path / "c").assert_input_error("no scan in common")
