"""`report`: its files and segment lists, and its pages in Chromium."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from splatlabel.common.errors import TransientError
from splatlabel.common.pipeline.segment_ids import read_segment_list
from splatlabel.common.storage.store import Store
from splatlabel.report import write_report
from tests.support.report_fixtures import ScanRecordFactory, launch_chromium, write_files

MARKUP = "</script></title><img src=x onerror=\"document.title='run'\"><u>{{ 7 * 7 }}&amp;"
UNSAFE_SEGMENT = "<img src=x onerror=alert(1)><u>a,b #?%41'\""
UNFLAGGED_SEGMENTS = [f"scan-{index}" for index in range(60)]
WORST_FIRST = [
    "broken-1",
    "broken-2",
    "markup",
    "short-1",
    "short-2",
    "jump",
    "mirror",
    "no laser (2)",
    "id",
    UNSAFE_SEGMENT,
]
WORST_FIRST += [*reversed(UNFLAGGED_SEGMENTS), "running"]


@pytest.fixture(scope="module")
def files(tiny_output):
    factory = ScanRecordFactory(tiny_output)
    scans = [
        *(
            factory.create_labelled_scan(name, median_error_mm=1 + index / 100)
            for index, name in enumerate(UNFLAGGED_SEGMENTS)
        ),
        factory.create_labelled_scan("mirror", median_error_mm=3, flags=["reflective"], moving_fraction=0.25),
        factory.create_labelled_scan("jump", median_error_mm=30, flags=["pose_jump", "reflective"]),
        factory.create_labelled_scan("no laser (2)", median_error_mm=20, has_laser=False),
        factory.create_labelled_scan("id", median_error_mm=5, flags=["ultrawide_has_no_lens_model"]),
        factory.create_labelled_scan(
            UNSAFE_SEGMENT, median_error_mm=2, source=f"/{MARKUP}", overrides={"depth": {"model": MARKUP}}
        ),
        *(
            factory.create_outcome(f"short-{index}", "skipped", "select", f"only {7**index} frames of the 200 needed")
            for index in (1, 2)
        ),
        *(
            factory.create_outcome(f"broken-{index}", "failed", "ingest", f"/a/{'x' * index}.rrd: truncated file")
            for index in (1, 2)
        ),
        factory.create_outcome("markup", "failed", "select", MARKUP, source=f"/{MARKUP}"),
        factory.create_outcome("running", "unfinished", "fit", ""),
    ]
    return {key: content for scan in scans for key, content in scan.items()}


@pytest.fixture
def store(files, tmp_path):
    return write_files(tmp_path / "store", files)


@pytest.fixture(scope="module")
def index_path(files, tmp_path_factory):
    return Path(write_report(str(write_files(tmp_path_factory.mktemp("report") / "<u>it's", files))))


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, index_path):
    """Yield the index page, and fail on any console message, script error, dialog or subresource request."""
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        unexpected_events = []
        page.on("console", lambda message: unexpected_events.append(message.text))
        page.on("pageerror", lambda error: unexpected_events.append(error))
        page.on("dialog", lambda dialog: (unexpected_events.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.is_navigation_request() or unexpected_events.append(request.url))
        page.goto(index_path.as_uri())
        yield page
        assert unexpected_events == []


def get_visible_segments(page):
    return page.locator("#rows .name").all_text_contents()


def get_titles(page, selector):
    return page.locator(selector).evaluate_all("elements => elements.map(element => element.title)")


def parse_written_page_count(result):
    return int(re.search(r"(\d+) pages written", result.err)[1])


def test_table_starts_with_worst_scan_and_sorts_by_column(page):
    assert page.locator(".card b").all_text_contents() == ["3", "2", "2", "63", "1"]
    assert get_visible_segments(page) == WORST_FIRST[:50]
    page.click("#next")
    assert get_visible_segments(page) == WORST_FIRST[50:]
    expect(page.locator("#next")).to_be_disabled()
    page.click("[data-sort='laser.splat_l1_mm']")
    assert get_visible_segments(page)[:5] == ["jump", "id", "mirror", UNSAFE_SEGMENT, "scan-59"]
    page.click("[data-sort='laser.splat_l1_mm']")
    assert get_visible_segments(page) == UNFLAGGED_SEGMENTS[:50]  # rows without the score stay last
    page.fill("[name=search]", "scan-")
    page.click("[data-sort=segment]")
    assert get_visible_segments(page) == UNFLAGGED_SEGMENTS[:50]  # scan-9 comes before scan-10


def test_filters_survive_navigation(page):
    page.click(".card.flagged")
    expect(page.locator("#rows .name")).to_have_text(["jump", "mirror"])
    page.select_option("[name=flag]", "pose_jump")
    page.click("#rows a")
    expect(page.locator("h1")).to_have_text("jump")
    expect(page.locator("#flags dt")).to_have_text(["pose_jump", "reflective"])
    page.go_back()
    expect(page.locator("#rows .name")).to_have_text(["jump"])
    page.click("#clear")
    page.fill("[name=search]", "TRUNCATED file")
    assert get_visible_segments(page) == ["broken-1", "broken-2"]
    page.fill("[name=search]", "no such text")
    expect(page.locator("#count")).to_have_text("No scan matches")
    expect(page.locator("#reasons a")).to_have_text(["2 scans", "1 scan", "2 scans"])
    page.locator("#reasons a").last.click()
    expect(page.locator("#rows .name")).to_have_text(["short-1", "short-2"])
    page.click("#rows a >> nth=1")
    expect(page.locator("#reason")).to_contain_text("only 49 frames")
    page.click("text=All scans")
    expect(page.locator("#rows tr")).to_have_count(50)


def test_scan_page_shows_preview_scores_and_timings(page, tiny_output):
    expect(page.locator("#previews h3 a")).to_have_text(["jump", "mirror", "no laser (2)"])
    counts = [re.findall(r"(\d+) (?:sound|flagged)", title) for title in get_titles(page, ".bins >> nth=0 >> div")]
    assert [sum(map(int, column)) for column in zip(*counts, strict=True)] == [63, 2]
    page.click("#rows >> text=mirror")
    columns = tiny_output.read_record("publish")["facts"]["preview"]["columns"]
    expect(page.locator(".captions span")).to_have_count(len(columns))
    assert page.locator(".captions span").nth(columns.index("laser")).text_content() == "Laser"
    assert page.locator(".preview img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    l1_mm = tiny_output.scores["laser"]["candidates"]["raw_lidar"]["l1_mm"]
    expect(page.locator("[title='laser.raw_lidar_l1_mm']")).to_have_text(f"{l1_mm:.1f}")
    expect(page.locator("#time tr")).to_have_count(len(tiny_output.read_record("outcome")["done"]))


def test_shows_moving_fraction_in_table_and_on_scan_page(page):
    page.click("[data-sort='quality.moving_fraction']")
    expect(page.locator("#rows tr").first).to_contain_text("0.250")
    page.click("#rows a")
    expect(page.locator("h1")).to_have_text("mirror")
    expect(page.locator("#motion")).to_contain_text("25.0% of the pixels")


def test_shows_default_mask_and_enlarges_preview(page, tiny_output):
    page.click("#rows >> text=mirror")
    trusted_fraction = tiny_output.scores["default_mask"]["candidates"]["wide"]["trusted"]
    expect(page.locator("#mask")).to_contain_text(f"{trusted_fraction:.1%} of the wide camera's pixels")
    expect(page.locator(".captions")).to_contain_text("With default mask")
    expect(page.locator(".times span").nth(1)).to_have_text("crop")
    image = page.locator(".preview img")
    assert image.evaluate("image => image.width < image.naturalWidth")
    image.click()
    assert image.evaluate("image => image.width === image.naturalWidth")


def test_escapes_html_in_names_reasons_and_settings(page, index_path):
    expect(page.locator("#reasons td.text").nth(1)).to_have_text(MARKUP)
    page.fill("[name=search]", MARKUP)
    assert get_visible_segments(page) == ["markup", UNSAFE_SEGMENT]
    expect(page.locator("u, img[src=x]")).to_have_count(0)
    page.click("#rows a >> nth=1")
    expect(page).to_have_title(f"{UNSAFE_SEGMENT} · splatlabel")
    expect(page.locator("h1")).to_have_text(UNSAFE_SEGMENT)
    expect(page.locator("#run")).to_contain_text(f"depth.model={MARKUP}")
    expect(page.locator("u, img[src=x]")).to_have_count(0)
    page.goto(index_path.with_name("scans").joinpath("markup.html").as_uri())
    expect(page.locator("#reason .text")).to_have_text(MARKUP)
    assert shlex.split(page.text_content("pre"))[:4] == ["splatlabel", "stage", "select", f"/{MARKUP}"]
    expect(page.locator("u, img[src=x]")).to_have_count(0)


def test_page_and_command_save_same_segment_list(page, index_path, cli, tmp_path):
    page.select_option("[name=state]", "sound")
    page.select_option("[name=score]", "held_out_lidar.splat_median_mm")
    page.fill("[name=limit]", "20")
    expect(page.locator("#list-warning")).to_contain_text("Excludes 1")
    with page.expect_download() as download:
        page.click("#save")
    where = "--where=held_out_lidar.splat_median_mm < 20"
    result = cli("report", index_path.parents[1], where, "--list", tmp_path / "list")
    assert "61 of 71 scans pass" in result.err
    assert "1 flagged reflective (see --allow-flag)" in result.err
    assert sorted(read_segment_list(download.value.path())) == read_segment_list(tmp_path / "list")
    assert set(read_segment_list(tmp_path / "list")) == {*UNFLAGGED_SEGMENTS, "id"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["id", "no laser (2)"]),
        (["--allow-flag=reflective"], ["id", "mirror", "no laser (2)"]),
        (["--allow-flag=all", "--where=quality.moving_fraction>0.1"], ["mirror"]),
        (["--allow-flag=all", "--where=laser.frames>0"], ["id", "jump", "mirror"]),
    ],
)
def test_segment_list_excludes_flagged_scans_unless_allowed(cli, index_path, tmp_path, options, expected):
    where = "--where=held_out_lidar.splat_median_mm>=2"
    assert cli("report", index_path.parents[1], where, *options, "--list", tmp_path / "list").exit_code == 0
    assert read_segment_list(tmp_path / "list") == expected


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--where=laser.splat_l1<3", "--list=list"], "laser.splat_l1_mm"),
        (["--where=good", "--list=list"], "not a condition"),
        (["--where=laser.splat_l1_mm<0", "--list=list"], "0 of 71 scans pass"),
        (["--where=laser.splat_l1_mm<3"], "add --list"),
        (["--list=list/below"], "list/below"),
        (["--list=."], "it is a directory"),
        (["--out=."], "move or delete it"),
    ],
)
def test_rejects_invalid_options_without_overwriting_files(cli, index_path, tmp_path, monkeypatch, options, phrase):
    foreign = {"list": b"foreign", "index.html": b"foreign"}
    monkeypatch.chdir(write_files(tmp_path, foreign))
    cli("report", index_path.parents[1], *options).assert_input_error(phrase)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == foreign


def test_rewrites_only_changed_pages_and_keeps_foreign_pages(cli, store, tiny_output):
    cli("report", store / "absent").assert_input_error("no segment")
    assert (parse_written_page_count(cli("report", store)), parse_written_page_count(cli("report", store))) == (71, 0)
    page_directory = store / "report" / "scans"
    write_files(
        store,
        ScanRecordFactory(tiny_output).create_labelled_scan("scan-1", flags=["poor_fit"])
        | {"report/scans/foreign.html": b""},
    )
    (page_directory / "scan-2.html").unlink()
    shutil.rmtree(store / "segments" / "scan-3")
    assert parse_written_page_count(cli("report", store)) == 2
    assert "poor_fit" in (page_directory / "scan-1.html").read_text()
    assert (page_directory / "scan-2.html").exists()
    assert not (page_directory / "scan-3.html").exists()
    assert (page_directory / "foreign.html").exists()


def test_next_report_completes_interrupted_report(cli, store, monkeypatch):
    original_write = Store.write

    def write_or_fail(self, key, content):
        if key == "scans/scan-30.html":
            raise TransientError("the storage is unavailable", "try again")
        original_write(self, key, content)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", write_or_fail)
        assert cli("report", store).exit_code == 75
    assert cli("report", store).exit_code == 0
    assert len(list(store.glob("report/scans/*"))) == 71


def test_tolerates_damaged_records(cli, store, files):
    without_preview = json.loads(files["segments/scan-0/publish.json"])
    del without_preview["facts"]["preview"]
    with_null_score = json.loads(files["segments/scan-4/publish.json"])
    with_null_score["facts"]["scores"]["laser"]["candidates"]["splat"]["l1_mm"] = None
    damaged_files = {
        "segments/scan-0/publish.json": json.dumps(without_preview).encode(),
        "segments/scan-1/publish.json": json.dumps(without_preview | {"facts": {"scores": 3}}).encode(),
        "segments/scan-2/outcome.json": b"{",
        "segments/scan-3/preview.jpg": b"truncated",
        "segments/scan-4/publish.json": json.dumps(with_null_score).encode(),
        "submissions/a.json": b"{",
        "report/contents.json": b"{",
    }
    (write_files(store, damaged_files) / "segments/scan-5/publish.json").unlink()
    assert cli("report", store).exit_code == 0
    page_texts = [(store / f"report/scans/scan-{index}.html").read_text() for index in range(6)]
    assert ["<img" in text for text in page_texts] == [False, False, False, False, True, False]
    expected_phrases = {
        0: "publish.json: damaged",
        1: "publish.json: damaged",
        2: "outcome.json: damaged",
        3: "or damaged",
        5: "missing",
    }
    for index, phrase in expected_phrases.items():
        assert phrase in page_texts[index]
    write_files(store, {"segments/scan-3/preview.jpg": files["segments/scan-3/preview.jpg"]})
    assert parse_written_page_count(cli("report", store)) == 1
    assert "<img" in (store / "report/scans/scan-3.html").read_text()


def test_writes_s3_report_to_s3_or_local_directory(s3, files, tmp_path):
    s3.client.pipe({f"bucket/reported/{key}": content for key, content in files.items() if "/scan-" not in key})
    first, second = (s3.run_cli("report", "s3://bucket/reported") for _ in range(2))
    assert first.stdout == "s3://bucket/reported/report/index.html\n"
    assert ("11 pages written" in first.stderr, "0 pages written" in second.stderr) == (True, True)
    assert s3.run_cli("report", "s3://bucket/reported", "--out", tmp_path).stdout == f"{tmp_path}/index.html\n"
    local_pages = {path.name: path.read_bytes() for path in tmp_path.glob("scans/*")}
    assert local_pages == {name: s3.client.cat_file(f"bucket/reported/report/scans/{name}") for name in local_pages}
    assert sum(b"data:image/jpeg" in content for content in local_pages.values()) == 5


def test_documented_commands_work_after_clean(cli, labelled_output, tmp_path, monkeypatch):
    output = labelled_output.copy(tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    assert cli("clean", "demo").exit_code == 0
    manual = (Path(__file__).parents[2] / "docs" / "report.md").read_text()
    for command in "".join(re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)).splitlines():
        result = cli(*shlex.split(command)[1:])
        assert result.exit_code == 0, result.err
    assert read_segment_list(tmp_path / "good.txt") == [output.segment]
    assert "data:image/jpeg" in (output.root / "report" / "scans" / f"{output.segment}.html").read_text()


@pytest.mark.parametrize("names", [["contents.json"], ["contents.json", "index.html"]])
def test_does_not_overwrite_foreign_index_or_contents(tiny_output, tmp_path, cli, names):
    for name in names:
        (tmp_path / name).write_text('{"foreign": 1}')
    cli("report", tiny_output.root, "--out", tmp_path).assert_input_error(names[-1], "another --out")
    assert {path.read_text() for path in tmp_path.iterdir()} == {'{"foreign": 1}'}
