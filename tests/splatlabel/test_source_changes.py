"""Detection of sources that were edited in place."""

import shutil
import tarfile
from pathlib import Path

import pytest

from splatlabel.common.pipeline.records import Manifest, SourceRecord
from splatlabel.common.pipeline.supersessions import get_successors, read_supersessions
from splatlabel.common.storage import keys
from splatlabel.common.storage.store import Store
from splatlabel.discovery.sources import discover_sources
from splatlabel.stages.ingest import content
from splatlabel.stages.ingest.comparison import IngestedScan
from splatlabel.stages.ingest.readers import read_segment_capture
from tests.support import exports
from tests.support.archives import write_zip_archive
from tests.support.corpus_v2 import CORPUS_OPTIONS, SEGMENT_ID, get_corpus_scene, prepare_layer_path
from tests.support.source_edits import (
    flip_middle_bit,
    install_mock_cluster,
    overwrite_preserving_metadata,
    rescale_depth,
    shift_poses,
)

LEGACY_ARCHIVE = Path(__file__).parents[1] / "data/store_v1.tar.xz"
LEGACY_SEGMENT = "kitchen-ffd1b1d5"
INGEST_OPTIONS = ["--preset=offline", "--set=ingest.check_geometry=false"]


@pytest.fixture(scope="module")
def tiny_scene():
    return exports.create_scene(frame_count=4, period_s=0.2, size=128)


@pytest.fixture
def export(tiny_scene, tmp_path):
    return exports.write_plain(tmp_path / "kitchen", tiny_scene, depth="npy")


@pytest.fixture
def ingest(cli, tmp_path):
    """A function that runs `stage ingest` and returns whether the stage was executed."""

    def run_ingest(*arguments):
        result = cli("stage", "ingest", *arguments, "--out", tmp_path / "out", *INGEST_OPTIONS)
        assert result.exit_code == 0, result.err
        return result.executed_stages == ["ingest"]

    return run_ingest


@pytest.fixture
def legacy_store(tmp_path):
    """The store of commit f7682cd, with its sources next to it and their URIs updated."""
    with tarfile.open(LEGACY_ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in (tmp_path / "store").glob("segments/*/*.json"):
        path.write_text(path.read_text().replace('"/data/', f'"{tmp_path}/'))
    return tmp_path / "store"


def discover_source(path):
    (source,) = discover_sources(str(path), [])
    return source


def compute_digest(path):
    return content.hash_capture(read_segment_capture(discover_source(path)), path.parent / "downloads").digest


def remove_digests(root, segment, *, finished_at="2026-01-01T00:00:00+00:00"):
    """Rewrite a segment that has only been ingested as commit f7682cd would have stored it."""
    from splatlabel.config.stages import STAGES
    from splatlabel.state.segment import Segment
    from splatlabel.state.segment_records import SegmentRecords

    store = Store(str(root))
    store.remove(keys.get_record_key(segment, "source"))
    records = SegmentRecords(store, segment)
    source = records.request.source.model_copy(update={"content_digest": ""})
    records.set_request(records.request.model_copy(update={"source": source}))
    manifest = records.manifests["ingest"]
    fingerprint = Segment(records, records.request).compute_fingerprint(STAGES["ingest"], manifest.settings, "")
    legacy_fields = {"fingerprint": fingerprint, "finished_at": finished_at}
    manifest.model_copy(update=legacy_fields).save(store, segment, "ingest")


@pytest.mark.parametrize(
    ("format_name", "patterns"),
    [
        ("stray", ["rgb.mp4", "depth/*", "confidence/*"]),
        ("stray-2021", ["depth/*.npy"]),
        ("polycam", ["*/corrected_images/*", "*/depth/*[0-9].png", "*/confidence/*[0-9].png"]),
        ("record3d-exr", ["*/rgb/*", "*/depth/*"]),
        ("scannerapp", ["frame_*.jpg", "depth_*", "conf_*"]),
        ("arkitscenes", ["vga_wide/*", "vga_wide_intrinsics/*", "lowres_depth/*", "confidence/*", "highres_depth/*"]),
        ("plain-npy", ["images/*", "depth/*", "confidence/*"]),
    ],
)
def test_digest_covers_every_file_and_survives_zipping(tiny_scene, tmp_path, format_name, patterns):
    path = exports.FORMATS[format_name].write(tmp_path / "kitchen", tiny_scene)
    digests = [compute_digest(path)]
    for pattern in patterns:
        flip_middle_bit(max(path.glob(pattern)))
        digests.append(compute_digest(path))
    assert len(set(digests)) == len(digests)
    assert compute_digest(write_zip_archive(path, tmp_path / "copy.zip")) == digests[-1]


def test_digest_covers_metadata_that_reaches_the_layers(tiny_scene, tmp_path):
    path = exports.write_record3d(tmp_path / "kitchen", tiny_scene, variant="exr")
    original_digest = compute_digest(path)
    metadata_path = path / "EXR_RGBD/metadata.json"
    metadata_path.write_text(metadata_path.read_text() + "\n")
    assert compute_digest(path) == original_digest
    metadata_path.write_text(metadata_path.read_text().replace("initPose", "ignoredX"))
    assert compute_digest(path) != original_digest


def test_edit_with_same_size_and_mtime_is_ingested_again(export, ingest, tmp_path):
    segment = discover_source(export).segment
    commands = ([export], ["--segment", segment], [write_zip_archive(export, tmp_path / "kitchen.zip")])
    assert [ingest(*arguments) for arguments in commands] == [True, False, False]
    flip_middle_bit(export / "depth/000002.npy")
    write_zip_archive(export, tmp_path / "kitchen.zip")
    assert ingest("--segment", segment)
    assert not ingest(export)
    flip_middle_bit(export / "depth/000001.npy")
    assert ingest(export)


def test_files_are_read_again_only_after_their_version_tags_change(export, ingest, monkeypatch, tmp_path):
    ingest(export)
    read_names = []
    compute_file_crc32 = content.compute_file_crc32

    def record_read(store, name, download_directory):
        read_names.append(name)
        return compute_file_crc32(store, name, download_directory)

    monkeypatch.setattr(content, "compute_file_crc32", record_read)
    assert not ingest(export)
    assert read_names == []
    (export / "depth/000001.npy").touch()
    assert not ingest(export)
    assert "000001.npy" in read_names
    assert not ingest(shutil.copytree(export, tmp_path / "elsewhere/kitchen"))


def test_unreadable_subdirectory_that_no_reader_uses_is_ignored(export, ingest, monkeypatch):
    (export / "lost+found").mkdir()
    iterdir = Path.iterdir

    def list_with_permissions(path):  # file modes do not restrict root
        if path.name == "lost+found":
            raise PermissionError(path)
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", list_with_permissions)
    assert ingest(export)


@pytest.mark.parametrize("command", [["stage", "ingest"], ["submit"]])
def test_edited_export_next_to_its_backup_is_refused(tiny_scene, cli, tmp_path, monkeypatch, command):
    submitted_segments = install_mock_cluster(monkeypatch)
    export = exports.write_plain(tmp_path / "scans/kitchen", tiny_scene, depth="npy")
    backup = shutil.copytree(export, tmp_path / "scans/backup/kitchen")
    arguments = [*command, tmp_path / "scans", "--out", tmp_path / "out", *INGEST_OPTIONS]
    assert cli(*arguments).exit_code == 0
    submitted_segments.clear()
    flip_middle_bit(export / "depth/000002.npy")
    result = cli(*arguments)
    result.assert_input_error(str(export), str(backup), "content differs")
    assert (result.executed_stages, submitted_segments) == ([], [])


def test_edit_on_s3_is_detected_and_an_upload_changes_nothing(s3, export, ingest, tmp_path):
    def ingest_from_s3():
        s3.upload(export, "bucket/edited/kitchen")
        result = s3.run_cli("stage", "ingest", "s3://bucket/edited", "--out", tmp_path / "out", *INGEST_OPTIONS)
        assert result.returncode == 0, result.stderr
        return "up to date" not in result.stderr

    ingest(export)
    assert not ingest_from_s3()
    flip_middle_bit(export / "depth/000002.npy")
    assert ingest_from_s3()


def test_rrd_edit_before_the_hashed_tail_is_detected(corpus, ingest, monkeypatch, tmp_path):
    monkeypatch.setattr("splatlabel.common.scan.source._HASHED_TAIL_BYTES", 64)
    copy = shutil.copytree(corpus, tmp_path / "corpus")
    assert [ingest(corpus), ingest(copy)] == [True, False]
    flip_middle_bit(next((copy / "depth").iterdir()))
    assert ingest(copy)


def test_changed_laser_layer_is_only_rescored(cli, tmp_path, tmp_path_factory, monkeypatch):
    submitted_segments = install_mock_cluster(monkeypatch)
    corpus = shutil.copytree(get_corpus_scene(tmp_path_factory.getbasetemp()).v2_root, tmp_path / "corpus")
    laser_path = prepare_layer_path(corpus, "gt_depth")
    laser_content = laser_path.read_bytes()
    laser_path.unlink()
    arguments = [corpus, "--out", tmp_path / "out", *CORPUS_OPTIONS]
    assert cli("run", *arguments).exit_code == 0
    assert (cli("submit", *arguments).exit_code, submitted_segments) == (0, [])
    laser_path.write_bytes(laser_content)
    assert (cli("submit", *arguments).exit_code, submitted_segments) == (0, [SEGMENT_ID])
    assert cli("run", *arguments).executed_stages == ["evaluate", "publish"]
    assert "laser" in Manifest.load(Store(str(tmp_path / "out")), SEGMENT_ID, "publish").facts["scores"]


def test_legacy_source_older_than_its_ingest_is_adopted_without_decoding(legacy_store, cli, tmp_path, monkeypatch):
    store = Store(str(legacy_store))
    manifest = Manifest.load(store, LEGACY_SEGMENT, "ingest")
    manifest.model_copy(update={"finished_at": "2100-01-01T00:00:00+00:00"}).save(store, LEGACY_SEGMENT, "ingest")
    monkeypatch.delattr(IngestedScan, "from_capture")
    assert cli("stage", "ingest", tmp_path / "kitchen", "--out", legacy_store).exit_code == 0
    assert SourceRecord.load(store, LEGACY_SEGMENT, "source").content.adopted_digest


def test_older_copy_of_a_legacy_source_at_another_uri_is_compared(export, ingest, tmp_path):
    corrected = shutil.copytree(export, tmp_path / "corrected/kitchen")
    shutil.copyfile(corrected / "depth/000001.npy", corrected / "depth/000002.npy")
    ingest(export)
    remove_digests(tmp_path / "out", discover_source(export).segment, finished_at="2100-01-01T00:00:00+00:00")
    assert ingest(corrected)


@pytest.mark.parametrize("asset", ["vga_wide_intrinsics", "depth", None])
def test_legacy_source_is_compared_with_its_layers(tiny_scene, ingest, tmp_path, asset):
    path = exports.FORMATS["plain-npy" if asset == "depth" else "arkitscenes"].write(tmp_path / "kitchen", tiny_scene)
    ingest(path)
    remove_digests(tmp_path / "out", discover_source(path).segment)
    if asset == "depth":
        (path / "depth/000002.npy").write_bytes((path / "depth/000001.npy").read_bytes())
    elif asset:
        pincam_path = max((path / asset).iterdir())
        width, height, fx, *others = pincam_path.read_bytes().split()
        edited_fx = fx[:2] + b"%d" % ((int(fx[2:3].replace(b".", b"0")) + 1) % 10) + fx[3:]
        overwrite_preserving_metadata(pincam_path, b" ".join([width, height, edited_fx, *others]))
    assert ingest(path) == bool(asset)
    assert not ingest(path)


def test_adopted_digest_survives_a_settings_change_and_detects_later_edits(export, ingest, tmp_path):
    ingest(export)
    remove_digests(tmp_path / "out", discover_source(export).segment)
    assert [ingest(export, "--set=ingest.crf=30"), ingest(export)] == [True, False]
    flip_middle_bit(export / "depth/000002.npy")
    assert ingest(export)


@pytest.mark.parametrize("is_depth_rescaled", [False, True])
def test_legacy_segment_is_superseded_by_its_correction(legacy_store, cli, tmp_path, is_depth_rescaled):
    export = tmp_path / "kitchen"
    shift_poses(export)
    if is_depth_rescaled:
        rescale_depth(export)
    assert cli("stage", "ingest", export, "--out", legacy_store, *INGEST_OPTIONS).exit_code == 0
    successors = get_successors(read_supersessions(Store(str(legacy_store))))
    assert successors == {LEGACY_SEGMENT: discover_source(export).segment}


def test_legacy_segment_is_not_superseded_by_another_capture(legacy_store, cli, tmp_path):
    shutil.rmtree(tmp_path / "kitchen")
    export = exports.write_plain(tmp_path / "kitchen", exports.create_scene(frame_count=3, size=128, seed=7))
    assert cli("stage", "ingest", export, "--out", legacy_store, *INGEST_OPTIONS).exit_code == 0
    assert read_supersessions(Store(str(legacy_store))) == {}
