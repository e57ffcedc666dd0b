"""No command replaces or deletes a foreign file, and every command still replaces its own."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import rerun as rr
from PIL import Image

import splatlabel
from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.published_files import PublishedFiles
from splatlabel.common.pipeline.segment_ids import read_segment_list
from splatlabel.common.storage import keys
from splatlabel.common.storage.store import Store
from splatlabel.simulate import Simulation
from splatlabel.simulate.scan import simulate_scan
from splatlabel.viewer.screenshot_file import write_screenshot
from tests.support.catalog_fixtures import publish_stub_segment, query_segment_rows
from tests.support.fault_injection import SignalAtFileOperation, Worker
from tests.support.layer_comparison import hash_files
from tests.support.runs import PipelineOutput
from tests.support.stored_data import ARCHIVE_VERSIONS, SEGMENT

FOREIGN_CONTENT = b"user data\n"
REFUSAL = ("not splatlabel's", "move or delete it")
PUBLISHED_KEYS = [keys.get_layer_key("base", SEGMENT), *keys.get_published_keys(SEGMENT, ["splat_depth"])]
SIMULATION = Simulation(seconds=1, fps=5, size=128, ultrawide=False, laser=False)


def write_foreign_file(path, content=FOREIGN_CONTENT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_foreign_layer(path, segment=SEGMENT):
    """Write a valid recording with the scan's ids, as another pipeline would."""
    path.parent.mkdir(parents=True, exist_ok=True)
    chunks = [rr.chunk.Chunk.from_property("note", rr.AnyValues(text="foreign"))]
    rr.chunk.LazyChunkStream.from_iter(chunks).write_rrd(path, application_id="arkitscenes", recording_id=segment)
    return path


def record_signatures(store_directory, scratch_directory):
    """Record the signatures of `PUBLISHED_KEYS`, as their upload does."""
    copies = {
        key: Path(shutil.copy(store_directory / key, scratch_directory / str(index)))
        for index, key in enumerate(PUBLISHED_KEYS)
    }
    PublishedFiles(Store(str(store_directory)), SEGMENT).reserve_keys(copies)


def require_replaceable_keys(store_directory):
    PublishedFiles(Store(str(store_directory)), SEGMENT).require_replaceable(PUBLISHED_KEYS)


def encode_png(colour):
    buffer = io.BytesIO()
    Image.new("RGB", (4, 4), colour).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.mark.parametrize("has_signatures", [False, True])
@pytest.mark.parametrize("key", PUBLISHED_KEYS)
def test_run_rejects_foreign_output_before_any_stage(cli, store_directory, tmp_path, key, has_signatures):
    if has_signatures:
        record_signatures(store_directory, tmp_path)
    path = (write_foreign_layer if key.endswith(".rrd") else write_foreign_file)(store_directory / key)
    initial_hashes = hash_files(store_directory)
    result = cli("run", tmp_path / "kitchen", "--out", store_directory, "--force")
    result.assert_input_error(str(path), *REFUSAL)
    assert result.executed_stages == []
    assert hash_files(store_directory) == initial_hashes


def test_publish_deletes_only_its_own_stale_layers(cli, store_directory, tmp_path, set_stage_versions):
    set_stage_versions(ARCHIVE_VERSIONS)
    foreign_paths = [
        write_foreign_layer(store_directory / keys.get_layer_key("promptda", SEGMENT)),
        write_foreign_file(store_directory / keys.get_layer_key("moge_normals", SEGMENT)),
    ]
    foreign_contents = [path.read_bytes() for path in foreign_paths]
    publish_stub_segment(store_directory, SEGMENT, layers=["ultrawide_normals"], write_manifest=False)
    assert cli("stage", "publish", tmp_path / "kitchen", "--out", store_directory, "--force").exit_code == 0
    assert not (store_directory / keys.get_layer_key("ultrawide_normals", SEGMENT)).exists()
    assert len(splatlabel.LabelDataset(store_directory, allow_flags=["all"])) == 3
    assert cli("clean", store_directory).exit_code == 0
    assert [path.read_bytes() for path in foreign_paths] == foreign_contents
    result = cli("run", tmp_path / "kitchen", "--out", store_directory, "--set=depth.model=absent/model", "--force")
    result.assert_input_error(str(foreign_paths[0]), *REFUSAL)


@pytest.mark.parametrize("has_signatures", [False, True])
@pytest.mark.parametrize("damage", ["truncated", "corrupt", "empty", "records_deleted", "optimized"])
def test_damaged_output_remains_replaceable(store_directory, tmp_path, damage, has_signatures):
    if has_signatures:
        record_signatures(store_directory, tmp_path)
    if damage == "records_deleted":
        for path in store_directory.glob("segments/*/*.json"):
            path.unlink()
    elif damage == "optimized":
        path = store_directory / keys.get_layer_key("splat_depth", SEGMENT)
        command = [sys.executable, "-m", "rerun_cli", "rrd", "optimize", path, "-o", tmp_path / "optimized.rrd"]
        subprocess.run(command, check=True, capture_output=True)
        shutil.move(tmp_path / "optimized.rrd", path)
    else:
        for path in (store_directory / key for key in PUBLISHED_KEYS):
            content = path.read_bytes()
            head = content[: len(content) // 2]
            tail = bytes([content[len(head)] ^ 1]) + content[len(head) + 1 :]
            path.write_bytes({"truncated": head, "corrupt": head + tail, "empty": b""}[damage])
    require_replaceable_keys(store_directory)


def test_signature_rejects_edited_splat_with_the_original_header(store_directory, tmp_path):
    record_signatures(store_directory, tmp_path)
    path = store_directory / keys.get_splat_key(SEGMENT, "ply")
    header, separator, vertices = path.read_bytes().partition(b"end_header\n")
    path.write_bytes(header + separator + bytes(len(vertices)))
    with pytest.raises(InputError, match=path.name):
        require_replaceable_keys(store_directory)


def test_run_resumes_with_other_settings_after_kill_between_uploads(cli, store_directory, tmp_path):
    command = ["run", tmp_path / "kitchen", "--out", store_directory]
    fault = SignalAtFileOperation(store_directory, 1, path_filter=f"splats/.{SEGMENT}.safetensors")
    assert Worker(tmp_path, *command, "--set=fit.max_gaussians=300", fault=fault).wait() == -signal.SIGKILL
    result = cli(*command, "--set=fit.seed=1")
    assert (result.exit_code, result.executed_stages[-1]) == (0, "publish"), result.err


def test_s3_check_reads_only_the_heads_of_owned_files(s3, store_directory, tmp_path):
    record_signatures(store_directory, tmp_path)
    foreign_key = keys.get_layer_key("promptda", SEGMENT)
    write_foreign_layer(store_directory / foreign_key)
    s3.upload(store_directory, "bucket/ownership")
    script = f"""
from splatlabel.common.pipeline.published_files import PublishedFiles
from splatlabel.common.storage.store import Store

class CountingStore(Store):
    byte_count = 0
    def read(self, key, **byte_range):
        content = super().read(key, **byte_range)
        self.byte_count += len(content or b"")
        return content

store = CountingStore("s3://bucket/ownership")
files = PublishedFiles(store, {SEGMENT!r})
files.require_replaceable({PUBLISHED_KEYS!r})
assert store.byte_count < 10_000, store.byte_count
files.remove_owned_files([{foreign_key!r}, {PUBLISHED_KEYS[1]!r}])
assert store.get_size({foreign_key!r}) and store.get_size({PUBLISHED_KEYS[1]!r}) is None
"""
    subprocess.run([sys.executable, "-c", script], env=s3.environment, check=True)


def test_clean_keeps_foreign_files_among_intermediates(cli, store_directory):
    mesh_path = PipelineOutput(store_directory, SEGMENT).get_file_path("fuse", "mesh.safetensors")
    foreign_paths = {write_foreign_file(mesh_path), write_foreign_file(mesh_path.with_name("notes.txt"))}
    partial_name = f".{SEGMENT}.rrd.{'0' * 32}"
    foreign_partial_path = write_foreign_file(store_directory / "layers/custom" / partial_name)
    partial_path = write_foreign_file(store_directory / "layers/splat" / partial_name)
    write_foreign_file(mesh_path.with_name(f".wide.parquet.{'0' * 32}"))
    assert cli("clean", store_directory).exit_code == 0
    assert {path for path in (store_directory / "work").rglob("*") if path.is_file()} == foreign_paths
    assert (foreign_partial_path.exists(), partial_path.exists()) == (True, False)


@pytest.mark.parametrize("key", ["index.html", "contents.json", f"scans/{SEGMENT}.html"])
def test_report_rejects_foreign_file_that_replaced_its_own(cli, store_directory, tmp_path, key):
    site_directory = tmp_path / "site"
    assert cli("report", store_directory, "--out", site_directory).exit_code == 0
    (site_directory / "contents.json").unlink()
    path = write_foreign_file(site_directory / key)
    initial_hashes = hash_files(site_directory)
    cli("report", store_directory, "--out", site_directory).assert_input_error(str(path), *REFUSAL)
    assert hash_files(site_directory) == initial_hashes


def test_report_keeps_foreign_page_of_deleted_scan(cli, store_directory):
    assert cli("report", store_directory).exit_code == 0
    path = write_foreign_file(store_directory / f"report/scans/{SEGMENT}.html")
    shutil.rmtree(store_directory / keys.get_segment_directory(SEGMENT))
    assert cli("report", store_directory).exit_code == 0
    assert path.read_bytes() == FOREIGN_CONTENT


@pytest.mark.parametrize(
    "content", [b"x,y\n1,2\n", b"a\nb\n", b"segment\nb\na\n", b"segment\na # good\n", b"segment\n"]
)
def test_list_rejects_foreign_file(cli, store_directory, tmp_path, content):
    path = write_foreign_file(tmp_path / "list.csv", content)
    result = cli("report", store_directory, "--allow-flag=all", "--list", path)
    result.assert_input_error(str(path), *REFUSAL, "--list")
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", [b"", b"segment\na\nb\n"])
def test_list_replaces_empty_file_or_earlier_list_through_symlink(cli, store_directory, tmp_path, content):
    path = write_foreign_file(tmp_path / "list.txt", content)
    link_path = tmp_path / "link.txt"
    link_path.symlink_to(path)
    assert cli("report", store_directory, "--allow-flag=all", "--list", link_path).exit_code == 0
    assert (link_path.is_symlink(), read_segment_list(path)) == (True, [SEGMENT])


def test_list_writes_to_standard_output_and_pipes(cli, store_directory, tmp_path):
    stdout_path = tmp_path / "stdout"
    stdout_path.symlink_to("/proc/self/fd/1")  # what /dev/stdout is
    arguments = ("report", store_directory, "--allow-flag=all", "--list")
    assert cli(*arguments, stdout_path).out.startswith(f"segment\n{SEGMENT}\n")
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as reader:
        with os.fdopen(write_descriptor, "w"):
            assert cli(*arguments, f"/proc/self/fd/{write_descriptor}").exit_code == 0
        assert reader.read() == f"segment\n{SEGMENT}\n"


@pytest.mark.parametrize("key", ["splat.ply", "wide/cameras.json"])
def test_export_rejects_foreign_file_that_replaced_its_own(cli, store_directory, tmp_path, key):
    arguments = ("export", store_directory, "--out", tmp_path / "files", "--allow-flag=all", "--only=splat")
    assert cli(*arguments, "--only=frames").exit_code == 0
    path = write_foreign_file(tmp_path / "files" / SEGMENT / key)
    initial_hashes = hash_files(tmp_path / "files")
    cli(*arguments, "--only=frames").assert_input_error(str(path), *REFUSAL)
    assert hash_files(tmp_path / "files") == initial_hashes


def test_export_of_another_run_keeps_replaced_file_and_accepts_record_without_signatures(
    cli, store_directory, tmp_path
):
    arguments = ("export", store_directory, "--out", tmp_path / "files", "--allow-flag=all", "--only=frames")
    assert cli(*arguments, "--only=splat").exit_code == 0
    path = write_foreign_file(tmp_path / "files" / SEGMENT / "splat.ply")
    record_path = path.with_name(".splatlabel-export.json")
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"fingerprint": "other"}))
    assert cli(*arguments).exit_code == 0
    assert path.read_bytes() == FOREIGN_CONTENT
    record = json.loads(record_path.read_text())
    del record["signatures"]
    record_path.write_text(json.dumps(record))
    assert cli(*arguments, "--min-confidence=0").exit_code == 0


def test_simulate_resumes_but_rejects_foreign_layer(tmp_path):
    segment = simulate_scan(str(tmp_path), SIMULATION)
    base_path = tmp_path / f"base/{segment}.rrd"
    base_path.unlink()
    simulate_scan(str(tmp_path), SIMULATION)
    base_path.unlink()
    path = write_foreign_layer(tmp_path / f"depth/{segment}.rrd", segment)
    initial_hashes = hash_files(tmp_path)
    with pytest.raises(InputError, match=str(path)):
        simulate_scan(str(tmp_path), SIMULATION)
    assert hash_files(tmp_path) == initial_hashes


@pytest.mark.parametrize("key", ["report/index.html", "report/scans/sim-0.html", "scans/depth/sim-0.rrd"])
def test_demo_rejects_foreign_file_before_simulating(cli, tmp_path, key):
    path = write_foreign_file(tmp_path / key)
    cli("demo", "--out", tmp_path).assert_input_error(str(path), *REFUSAL)
    assert [other for other in tmp_path.rglob("*") if other.is_file()] == [path]


def test_screenshot_replaces_only_an_earlier_screenshot(cli, store_directory, tmp_path):
    path = tmp_path / "view.png"
    for colour in ((255, 0, 0), (0, 0, 255)):
        write_screenshot(path, encode_png(colour))
        with Image.open(path) as image:
            assert (image.getpixel((0, 0)), image.info["Software"]) == (colour, "splatlabel")
    foreign_png = encode_png((0, 255, 0))
    path.write_bytes(foreign_png)
    cli("view", store_directory, SEGMENT, "--screenshot", path).assert_input_error(str(path), *REFUSAL)
    assert path.read_bytes() == foreign_png


@pytest.mark.parametrize(("layer", "exit_code"), [("splat_depth", 2), ("depth", 0), ("promptda", 0)])
def test_plain_catalog_keeps_foreign_layer_with_a_name_that_splatlabel_uses(
    cli, store_directory, tmp_path, layer, exit_code
):
    url = write_foreign_layer(tmp_path / "foreign.rrd").as_uri()
    with rr.server.Server(temporary=True) as server:
        server.client().create_dataset("splatlabel").register([url], layer_name=layer).wait()
        result = cli("run", tmp_path / "kitchen", "--out", store_directory, "--catalog", server.url())
        assert result.exit_code == exit_code, result.err
        row = query_segment_rows(server.url())[SEGMENT]
    assert dict(zip(row["rerun_layer_names"], row["rerun_storage_urls"], strict=True))[layer] == url
    assert ("evaluation" in row["rerun_layer_names"]) == (exit_code == 0)
