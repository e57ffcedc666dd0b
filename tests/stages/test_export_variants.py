"""Exports that are zipped, re-encoded, batched, partially copied or oversized."""

import io
import json
import re
import shutil
import struct
import tempfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from splatlabel.common.storage import archive
from splatlabel.config import settings
from splatlabel.discovery import sources
from splatlabel.stages.ingest import capture, parsing
from tests.support import exports
from tests.support.archives import JUNK, write_zip_archive
from tests.support.runs import QUICK_OPTIONS, PipelineOutput

FORMAT_NAMES = ("stray", "polycam", "record3d-exr", "scannerapp", "arkitscenes", "plain")


@pytest.fixture
def copy_export(get_export_path, tmp_path):
    def copy_format(name, destination="kitchen"):
        return shutil.copytree(get_export_path(name), tmp_path / destination)

    return copy_format


def convert_to_german_csv(text):
    rows = [[cell.strip().replace(".", ",") for cell in line.split(",")] for line in text.splitlines()]
    if not rows[0][0][0].isdigit():
        rows = [[*(cell.lstrip("0") or cell[:1] for cell in row), "Küche"] for row in rows]
        rows[0] = [cell.upper() for cell in rows[0]]
    return "\r\n".join(["sep=;", *(";".join(row) for row in rows), ";;;"]).encode("cp1252")


def add_platform_variations(directory):
    """Change text encodings and the case of suffixes, and add the metadata files of macOS and Windows."""
    for path in sorted(directory.rglob("*"), reverse=True):
        if path.suffix == ".json":
            path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-16", newline="\r\n")
        elif path.suffix == ".csv":
            path.write_bytes(convert_to_german_csv(path.read_text()))
        elif path.suffix in (".traj", ".pincam"):
            path.write_text(path.read_text() + "\n\n", "utf-8-sig", newline="\r\n")
        if path.is_file():
            path.rename(path.with_suffix(path.suffix.upper())).with_name(f"._{path.name}").write_bytes(JUNK)
        else:
            for name in (".DS_Store", "Thumbs.db", "desktop.ini"):
                (path / name).write_bytes(JUNK)


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_zip_with_platform_variations_matches_clean_directory(
    name, get_export_path, copy_export, run_selection, tmp_path
):
    add_platform_variations(directory := copy_export(name))
    prefix = "My scans/Küche v1.2 [final]/"
    path = write_zip_archive(
        directory, tmp_path / "Größe 1.ZIP", prefix, [f"__MACOSX/{prefix}._rgb.mp4", "__MACOSX/x/odometry.csv"]
    )
    clean_output = run_selection(get_export_path(name))
    variant_output = run_selection(path)
    assert variant_output.selection_hashes == clean_output.selection_hashes
    assert variant_output.segment.endswith(clean_output.segment[-9:])
    assert variant_output.read_record("ingest")["facts"]["unreadable_frames"] == 0


def test_zip_and_extracted_directory_have_same_ids(get_export_path, tmp_path):
    (expected,) = sources.discover_sources(str(get_export_path("stray")), [])
    windows_archive = zipfile.ZipFile(tmp_path / "windows.zip", "w")
    for path in (path for path in get_export_path("stray").rglob("*") if path.is_file()):
        windows_archive.write(path, "\\".join(["kitchen", *path.relative_to(get_export_path("stray")).parts]))
    windows_archive.close()
    for path in (write_zip_archive(get_export_path("stray"), tmp_path / "kitchen.zip"), windows_archive.filename):
        (source,) = sources.discover_sources(str(path), [])
        assert (source.segment, source.content_id) == (expected.segment, expected.content_id)


def test_zip_member_names_cannot_traverse_paths(get_export_path, run_selection, tmp_path, monkeypatch):
    (scratch_directory := tmp_path / "a/b/scratch").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch_directory))
    traversal_names = [f"{'../' * levels}escaped/rgb.mp4" for levels in range(1, 7)] + [f"{tmp_path}/escaped.txt"]
    path = write_zip_archive(get_export_path("stray"), tmp_path / "scan.zip", junk_names=traversal_names)
    assert len(run_selection(path).load_selected_frames()) == 24
    assert not list(tmp_path.rglob("escaped*"))
    assert not list(scratch_directory.iterdir())


def write_mixed_batch(root, get_export_path, scene):
    """Write four valid captures, three of them with the same name, and three invalid ones."""
    short_scene = exports.ExportScene(
        *(items[:12] for items in (scene.times_s, scene.cameras, scene.rgbs, scene.lidars)), {}
    )
    shutil.copytree(get_export_path("stray"), root / "monday/kitchen")
    exports.write_stray(root / "tuesday/kitchen", short_scene)
    write_zip_archive(get_export_path("polycam"), root / "kitchen.zip")
    with zipfile.ZipFile(root / "from the phone.zip", "w") as file:
        file.write(get_export_path("r3d"), "hall.r3d")
    shutil.copytree(get_export_path("plain"), root / "a half", ignore=shutil.ignore_patterns("00001*"))
    (root / "cut.zip").write_bytes((root / "kitchen.zip").read_bytes()[:9999])
    (root / "empty").mkdir()
    (root / "poses.csv").write_text("left over")
    (root / "notes").mkdir()
    (root / "notes/todo.txt").write_text("scan the hall")
    return root


def test_batch_continues_after_invalid_exports(get_export_path, scene, tmp_path, cli):
    root = write_mixed_batch(tmp_path / "scans", get_export_path, scene)
    for _ in range(2):  # the second run has its output directory among the sources
        result = cli("stage", "ingest", root, "--out", root / "out", *QUICK_OPTIONS)
        errors = [line for line in result.err.splitlines() if line.startswith("error: ")]
        failed_names = [re.split("[/:]", error.removeprefix(f"error: {root}/"))[0] for error in errors]
        assert (result.exit_code, failed_names) == (2, ["a half", "cut.zip", "empty"])
    segments = sorted(path.stem for path in root.glob("out/layers/base/*.rrd"))
    assert [segment[:-9] for segment in segments] == ["hall", "kitchen", "kitchen", "kitchen"]
    dry_run = cli("submit", root, "--out", root / "out", "--dry-run")
    assert (dry_run.exit_code, [segment in dry_run.out for segment in segments]) == (2, [True] * 4)
    (tmp_path / "list.csv").write_text(f"Segment;note\r\n{segments[0]};Küche\r\n", "utf-16")
    single_run = cli(
        "stage", "select", root, "--segments", tmp_path / "list.csv", "--out", root / "out", "--min-frames=5"
    )
    assert (single_run.exit_code, single_run.executed_stages) == (0, ["select"]), single_run.err


def test_renders_with_same_name_and_trajectory_have_distinct_ids(copy_export):
    first, second = copy_export("plain", "a/render"), copy_export("plain", "b/render")
    shutil.copy(second / "images/000001.jpg", second / "images/000000.jpg")
    assert len({source.segment for source in sources.discover_sources(str(first.parents[1]), [])}) == 2


def test_s3_batch_matches_local_batch(s3, get_export_path, scene, tmp_path, cli):
    root = write_mixed_batch(tmp_path / "scans", get_export_path, scene)
    s3.upload(root, "bucket/captures")
    remote = s3.run_cli("stage", "ingest", "s3://bucket/captures", "--out", tmp_path / "remote", *QUICK_OPTIONS)
    assert (remote.returncode, remote.stderr.count("error: ")) == (2, 2), remote.stderr
    cli("stage", "ingest", root, "--out", tmp_path / "local", *QUICK_OPTIONS)
    assert cli("stage", "select", root, "--out", tmp_path / "local", "--min-frames=5").executed_stages == ["select"] * 4
    s3.run_cli("stage", "select", "s3://bucket/captures", "--out", tmp_path / "remote", "--min-frames=5")
    for segment in (path.name for path in (tmp_path / "local/segments").iterdir()):
        assert (
            PipelineOutput(tmp_path / "remote", segment).selection_hashes
            == PipelineOutput(tmp_path / "local", segment).selection_hashes
        )


def make_file_remover(pattern):
    def remove_files(directory):
        for path in sorted(directory.rglob(pattern), reverse=True):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    return remove_files


def make_file_rewriter(pattern, transform):
    def rewrite_files(directory):
        for path in list(directory.rglob(pattern)):
            path.write_bytes(transform(path.read_bytes()))

    return rewrite_files


def truncate_to_half(content):
    return content[: len(content) // 2]


def encode_png(image):
    Image.fromarray(image).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def set_oversized_jpeg_header(content):
    offset = content.index(b"\xff\xc0") + 5
    return content[:offset] + struct.pack(">HH", 60000, 60000) + content[offset + 4 :]


@pytest.mark.parametrize(
    ("name", "corrupt_export", "phrases"),
    [
        *((name, make_file_remover("*depth*"), ["no depth"]) for name in FORMAT_NAMES),
        ("stray", make_file_rewriter("rgb.mp4", truncate_to_half), ["rgb.mp4", "truncated"]),
        ("stray", make_file_rewriter("rgb.mp4", lambda _: b"#EXTM3U\n"), ["rgb.mp4", "not an MP4"]),
        ("stray", make_file_remover("rgb.mp4"), ["rgb.mp4", "missing"]),
        ("stray", make_file_remover("00001*.png"), ["depth/000012.png", "missing"]),
        ("stray", make_file_rewriter("odometry.csv", truncate_to_half), ["odometry.csv", "no readable row"]),
        (
            "stray",
            make_file_rewriter("odometry.csv", lambda text: text.replace(b"qw", b"w")),
            ["odometry.csv", "column"],
        ),
        (
            "stray",
            make_file_rewriter("odometry.csv", lambda text: re.sub(rb"\n(\d+)\.\d+", rb"\n\1", text)),
            ["spreadsheet"],
        ),
        (
            "stray",
            make_file_rewriter("odometry.csv", lambda text: re.sub(rb"\n(\d+)\.", rb"\n1.\1.", text)),
            ["not a number"],
        ),
        (
            "stray",
            lambda directory: exports.write_video(directory / "rgb.mp4", [np.zeros((240, 320, 3), "u1")] * 9),
            ["9 fr"],
        ),
        (
            "stray-2021",
            make_file_rewriter("odometry.csv", lambda text: re.sub(rb"\n.*", b"", text, count=1)),
            ["23 rows"],
        ),
        ("arkitscenes", make_file_rewriter("*.traj", truncate_to_half), ["lowres_wide.traj", "truncated"]),
        ("scannerapp", make_file_remover("frame_0001*.jpg"), ["frame_00012.jpg", "missing"]),
        ("polycam", make_file_remover("1001*.jpg"), ["images/1001", "missing"]),
        ("record3d-exr", make_file_rewriter("metadata.json", truncate_to_half), ["metadata.json", "truncated"]),
        ("record3d-exr", make_file_rewriter("1*.exr", truncate_to_half), [".exr", "readable"]),
        ("scannerapp", make_file_remover("frame_0001*.json"), ["frame_00012.json", "missing"]),
        ("scannerapp", make_file_remover("conf_0001*"), ["confidence image is missing"]),
        ("arkitscenes", make_file_remover("*.traj"), ["lowres_wide.traj", "missing"]),
        ("arkitscenes", make_file_remover("*_intrinsics"), ["vga_wide_intrinsics"]),
        ("plain", make_file_rewriter("depth/*", lambda _: encode_png(np.full((192, 256), 99, np.uint8))), ["8 bits"]),
        (
            "plain",
            make_file_rewriter("depth/*", lambda _: encode_png(np.full((192, 256), 999, np.uint16)[:99])),
            ["size"],
        ),
        ("plain", make_file_rewriter("*.jpg", set_oversized_jpeg_header), [".jpg", "8192"]),
        ("plain", lambda root: shutil.copy(root / "images/000003.jpg", root / "images/000003.png"), ["the same frame"]),
        (
            "plain",
            make_file_rewriter("poses.csv", lambda text: text.replace(b"000003", b"000002")),
            ["line 5", "a row already"],
        ),
        ("plain", make_file_remover("*"), ["empty"]),
    ],
)
def test_invalid_export_reports_one_error_and_writes_no_layers(
    name, corrupt_export, phrases, copy_export, tmp_path, cli
):
    corrupt_export(directory := copy_export(name))
    cli("run", directory, "--out", tmp_path / "out", *QUICK_OPTIONS).assert_input_error(str(directory), *phrases)
    assert not list(tmp_path.glob("out/layers/*/*"))


def test_rejects_input_over_limits_before_reading(get_export_path, tmp_path, cli, monkeypatch):
    path = write_zip_archive(get_export_path("stray"), tmp_path / "scan.zip", junk_names=["big.bin"])
    content = path.read_bytes()
    offset = content.rindex(b"PK\1\2") + 24  # the last member's declared uncompressed size
    (tmp_path / "bomb.zip").write_bytes(content[:offset] + struct.pack("<I", 4 * 10**9) + content[offset + 4 :])
    cli("run", tmp_path / "bomb.zip", "--out", tmp_path / "out").assert_input_error("big.bin", "100 times")
    monkeypatch.setattr(capture, "MAX_FRAMES", 20)
    cli("run", path, "--out", tmp_path / "out").assert_input_error("24 frames", "limit is 20")
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 10**5)
    cli("run", path, "--out", tmp_path / "out").assert_input_error("scan.zip", "unpacked")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_reads_settings_file_in_windows_encodings(tmp_path, encoding):
    (tmp_path / "s.toml").write_text("# für die Küche\n[fit]\nsteps = 7\n", encoding, newline="\r\n")
    assert settings.read_overrides(tmp_path / "s.toml", []) == {"fit": {"steps": 7}}


@pytest.mark.parametrize("cell", ["-1234.5", "-1234,5", "-1,234.5", "-1.234,5", "-1 234,5", "-1.2345E+03"])
def test_parses_localised_numbers(cell):
    assert parsing.parse_number(cell) == -1234.5
