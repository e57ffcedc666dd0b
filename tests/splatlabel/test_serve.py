"""`splatlabel serve`, and `--catalog`."""

import json
import re
import shlex
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import rerun as rr

from splatlabel.catalog import capacity, sync
from splatlabel.catalog.server import ServeOptions, serve_store
from splatlabel.common.rrd.entities import LABEL_PINHOLES
from tests.support.catalog_fixtures import (
    STUB_LAYERS,
    publish_stub_segment,
    query_fingerprints,
    query_layer_names,
    query_segment_rows,
    start_serve_process,
)
from tests.support.minio import find_free_port, wait_until

MANUAL = (Path(__file__).parents[2] / "docs/viewing.md").read_text()
ALL_STUB_LAYERS = set(STUB_LAYERS)
SCORES_ONLY = {"evaluation"}


def start_server(root, **options):
    return serve_store(str(root), ServeOptions(port=0, **options))


@contextmanager
def process_requests_in_background(server):
    stop_event = threading.Event()

    def poll_requests():
        while not stop_event.wait(0.05):
            server.process_requests()

    thread = threading.Thread(target=poll_requests)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def get_all_layer_names(output, corpus):
    return set(output.layer_paths) | {path.name for path in corpus.iterdir()}


def count_depth_labels(url, segment):
    store = rr.catalog.CatalogClient(url).get_dataset("splatlabel").segment_store(segment)
    return sum(chunk.num_rows for chunk in store.stream().filter(content=f"{LABEL_PINHOLES['wide']}/depth_splat"))


def test_serves_source_scores_and_blueprint_after_clean(corpus, output, cli):
    assert cli("clean", output.root).exit_code == 0
    with start_server(output.root) as server:
        row = query_segment_rows(server.url)[output.segment]
        assert server.url.startswith("rerun+http://127.0.0.1:")
        assert server.dataset.default_blueprint()
    assert set(row["rerun_layer_names"]) == get_all_layer_names(output, corpus)
    assert row["property:laser:splat_l1_mm"] == [output.scores["laser"]["candidates"]["splat"]["l1_mm"]]
    assert row["property:quality:poor_fit"] == [False]


def test_serves_export_with_stored_source_layers(scannerapp_output):
    with start_server(scannerapp_output.root) as server:
        assert query_layer_names(server.url) == {scannerapp_output.segment: set(scannerapp_output.layer_paths)}
    with start_server(scannerapp_output.root, layers=["video_wide", "splat"]) as server:
        assert query_layer_names(server.url) == {scannerapp_output.segment: {"video_wide", "splat", "evaluation"}}


@pytest.mark.parametrize("fault", ["missing", "truncated", "zipped"])
def test_serves_labels_when_source_is_unusable(corpus, output, tmp_path, caplog, monkeypatch, fault):
    monkeypatch.setattr(sync.log, "handlers", [caplog.handler])
    request = output.read_record("request")
    uri = tmp_path / "scans"
    if fault == "truncated":
        (shutil.copytree(corpus, uri) / "depth" / f"{output.segment}.rrd").write_bytes(b"RRF2")
    if fault == "zipped":
        uri = shutil.make_archive(uri, "zip", corpus)
    request["source"]["uri"] = str(uri)
    (output.root / "segments" / output.segment / "request.json").write_text(json.dumps(request))
    with start_server(output.root) as server:
        assert query_layer_names(server.url) == {output.segment: set(output.layer_paths)}
    with start_server(output.root, segments=[output.segment]) as server:
        has_all_layers = query_layer_names(server.url)[output.segment] == get_all_layer_names(output, corpus)
    assert has_all_layers == (fault == "zipped")
    assert (f"source layers are omitted: {uri}" in caplog.text) == (fault != "zipped")


def test_fetches_catalog_source_only_on_request(corpus, output):
    with rr.server.Server(temporary=True) as other_catalog:
        dataset = other_catalog.client().create_dataset("scans")
        request = output.read_record("request")
        for path in corpus.glob("*/*.rrd"):
            dataset.register([path.as_uri()], layer_name=path.parent.name).wait()
        request["source"] |= {"kind": "catalog", "uri": f"{other_catalog.url()}/dataset/scans"}
        (output.root / "segments" / output.segment / "request.json").write_text(json.dumps(request))
        for requested_segments, expected in (
            ([], set(output.layer_paths)),
            ([output.segment], get_all_layer_names(output, corpus)),
        ):
            with start_server(output.root, segments=requested_segments) as server:
                assert query_layer_names(server.url)[output.segment] >= expected
                assert ("video_wide" in query_layer_names(server.url)[output.segment]) == bool(requested_segments)


def test_follows_store_without_mixing_runs(tmp_path):
    with start_server(tmp_path) as server:

        def poll_and_query():
            server.poll_store()
            return query_fingerprints(server.url), query_layer_names(server.url)

        publish_stub_segment(tmp_path, "a (1)", write_manifest=False)
        assert poll_and_query() == ({}, {})
        publish_stub_segment(tmp_path, "a (1)")
        assert poll_and_query() == ({"a (1)": {"first"}}, {"a (1)": ALL_STUB_LAYERS})
        for written_layers in (STUB_LAYERS[:1], STUB_LAYERS):
            publish_stub_segment(tmp_path, "a (1)", "later", written_layers, write_manifest=False)
            assert poll_and_query() == ({"a (1)": {"first"}}, {"a (1)": ALL_STUB_LAYERS})
        publish_stub_segment(tmp_path, "a (1)", "later", ["splat", "evaluation"])
        assert poll_and_query() == ({"a (1)": {"later"}}, {"a (1)": {"splat", "evaluation"}})
        publish_stub_segment(tmp_path, "b")
        publish_stub_segment(tmp_path, "b", "later", STUB_LAYERS[:1], write_manifest=False)
        (tmp_path / "layers/evaluation/a (1).rrd").unlink()
        assert poll_and_query() == ({"b": {"first"}}, {"b": SCORES_ONLY})


def test_damaged_manifest_does_not_block_other_segments(tmp_path):
    for segment in "ab":
        publish_stub_segment(tmp_path, segment)
    manifest_path = tmp_path / "segments" / "a" / "publish.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"facts": {}}))
    with start_server(tmp_path) as server:
        assert query_layer_names(server.url) == {"b": ALL_STUB_LAYERS}


def test_unregisters_layer_replaced_during_registration(tmp_path, monkeypatch):
    publish_stub_segment(tmp_path, "a")
    original_register = sync.register_layers

    def republish_and_register(dataset, registrations):
        publish_stub_segment(tmp_path, "a", "a much later run" * 9, STUB_LAYERS[:1], write_manifest=False)
        original_register(dataset, registrations)

    monkeypatch.setattr(sync, "register_layers", republish_and_register)
    with start_server(tmp_path) as server:
        assert query_fingerprints(server.url) == {}


def test_prioritises_scores_and_evicts_oldest_segment_on_request(tmp_path, monkeypatch, cli):
    limit = capacity.ResourceLimit(description="the test's limit", remedy="raise it")
    monkeypatch.setattr(capacity, "acquire_capacity", lambda: capacity.LayerCapacity(max_layers=5, limit=limit))
    for segment in "abc":
        publish_stub_segment(tmp_path, segment)
    with start_server(tmp_path) as server:
        assert query_layer_names(server.url) == {"a": ALL_STUB_LAYERS, "b": SCORES_ONLY, "c": SCORES_ONLY}
        with process_requests_in_background(server):
            assert cli("serve", tmp_path, "--segment=c", "--catalog", server.url).exit_code == 0
            cli("serve", tmp_path, "--segment=z", "--catalog", server.url).assert_input_error("z has no labels")
        assert query_layer_names(server.url) == {"a": SCORES_ONLY, "b": SCORES_ONLY, "c": ALL_STUB_LAYERS}
        with process_requests_in_background(server):
            result = cli("serve", tmp_path, "--segment=b", "--segment=a", "--catalog", server.url)
        result.assert_input_error("a: layers are omitted", "the test's limit")
        assert query_layer_names(server.url) == {"a": SCORES_ONLY, "b": ALL_STUB_LAYERS, "c": SCORES_ONLY}
        assert server.dataset.catalog.table_names() == ["splatlabel_store"]
        for segment in "def":
            publish_stub_segment(tmp_path, segment)
        server.poll_store()
        assert query_layer_names(server.url) == dict.fromkeys("abcde", SCORES_ONLY)


def test_raises_open_file_limit_and_reports_low_hard_limit(tmp_path):
    root = tmp_path / "out"
    log_path = tmp_path / "log"
    for index in range(100):
        publish_stub_segment(root, f"{index:03}")
    limits = (100, capacity.RESERVED_FILE_DESCRIPTORS + 200)
    with start_serve_process(root, log_path=log_path, open_file_limits=limits) as (process, url):
        is_complete = [layers == ALL_STUB_LAYERS for _, layers in sorted(query_layer_names(url).items())]
        assert is_complete == [True] * 50 + [False] * 50
    assert process.returncode == 0
    assert "050 and 49 more: layers are omitted, as they would exceed the hard limit" in log_path.read_text()
    limits = (100, capacity.RESERVED_FILE_DESCRIPTORS + 99)
    with start_serve_process(root, log_path=log_path, open_file_limits=limits) as (process, url):
        assert (url, process.wait()) == ("", 2)
    assert "100 scans need a layer each, but only 99 fit" in log_path.read_text()


def test_downloads_from_s3_only_requested_or_newly_published_segments(s3, corpus, output, tmp_path):
    uri = "s3://bucket/served (1)"
    segment = output.segment
    stub_store = tmp_path / "stubs"
    log_path = tmp_path / "log"
    publish_stub_segment(stub_store, "old")
    publish_stub_segment(stub_store, "other")
    for name in ("publish.json", "outcome.json"):
        (output.root / "segments" / segment / name).unlink()
    shutil.rmtree(output.root / "layers")
    s3.upload(shutil.copytree(stub_store, output.root, dirs_exist_ok=True), uri.removeprefix("s3://"))
    pod_arguments = ["stage", "publish", "", f"--out={uri}", "--recipe=", f"--batch={segment}", "--device=cpu"]
    with start_serve_process(uri, "--interval=0.3", log_path=log_path, env=s3.environment) as (_, url):
        assert query_layer_names(url) == {"old": SCORES_ONLY, "other": SCORES_ONLY}
        result = s3.run_cli(*pod_arguments, "--catalog=")
        assert result.returncode == 0, result.stderr
        manifest = json.loads(s3.client.cat_file(f"{uri}/segments/{segment}/publish.json"))
        wait_until(lambda: query_fingerprints(url).get(segment) == {manifest["fingerprint"]}, "the pod's layers")
        all_layers = set(manifest["facts"]["layers"]) | {path.name for path in corpus.iterdir()}
        assert query_layer_names(url) == {"old": SCORES_ONLY, "other": SCORES_ONLY, segment: all_layers}
        assert count_depth_labels(url, segment) == output.read_record("render")["facts"]["frames"]["wide"]

    with start_serve_process(uri, "--segment=old", "--interval=600", log_path=log_path, env=s3.environment) as (_, url):
        assert query_layer_names(url) == {"old": ALL_STUB_LAYERS}
        result = s3.run_cli(*pod_arguments, f"--catalog={url}")
        assert (result.returncode, "up to date" in result.stderr) == (0, True), result.stderr
        assert query_layer_names(url) == {"old": ALL_STUB_LAYERS, segment: all_layers}


def test_cache_size_limits_downloads(s3, tmp_path, cli, monkeypatch):
    for name, value in s3.aws_variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)
    for segment in "ab":
        publish_stub_segment(tmp_path, segment)
    s3.upload(tmp_path, "bucket/bounded")
    segment_bytes = sum((tmp_path / "layers" / name / "a.rrd").stat().st_size for name in ALL_STUB_LAYERS - SCORES_ONLY)
    cache_gb = 1.5 * segment_bytes / 1e9
    with (
        start_server("s3://bucket/bounded", segments="ab", cache_gb=cache_gb) as server,
        process_requests_in_background(server),
    ):
        assert query_layer_names(server.url) == {"a": ALL_STUB_LAYERS, "b": SCORES_ONLY}
        assert cli("serve", "s3://bucket/bounded", "--segment=b", "--catalog", server.url).exit_code == 0
        assert query_layer_names(server.url) == {"a": SCORES_ONLY, "b": ALL_STUB_LAYERS}
        cli("run", "x", "--out=s3://bucket/other", "--catalog", server.url).assert_input_error(
            "serves s3://bucket/bounded"
        )
    with rr.server.Server(temporary=True) as plain_catalog:
        cli("run", "x", "--out=s3://bucket/other", "--catalog", plain_catalog.url()).assert_input_error(
            "splatlabel serve"
        )


def test_plain_catalog_registers_up_to_date_segment_and_keeps_foreign_layers(corpus, output, cli, tmp_path):
    publish_stub_segment(tmp_path / "earlier", output.segment, layers=["promptda", "evaluation"])
    foreign_path = tmp_path / "foreign.rrd"
    foreign_chunk = rr.chunk.Chunk.from_property("note", rr.AnyValues(text="foreign"))
    rr.chunk.LazyChunkStream.from_iter([foreign_chunk]).write_rrd(
        foreign_path, application_id="arkitscenes", recording_id=output.segment
    )
    with rr.server.Server(temporary=True) as server:
        url = server.url()
        assert cli("serve", tmp_path / "earlier", "--catalog", url).exit_code == 0
        server.client().get_dataset("splatlabel").register([foreign_path.as_uri()], layer_name="foreign").wait()
        result = cli("run", corpus, "--out", output.root, "--catalog", url)
        assert (result.exit_code, result.executed_stages) == (0, [])
        assert query_layer_names(url) == {output.segment: get_all_layer_names(output, corpus) | {"foreign"}}
        assert query_fingerprints(url) == {output.segment: output.fingerprints}
        result = cli(
            "stage", "publish", "--out", output.root, "--segment", output.segment, f"--catalog={url}/my%20scans"
        )
        assert (result.exit_code, server.client().get_dataset("my scans").segment_ids()) == (0, [output.segment])


def test_unreachable_catalog_is_transient_failure_and_keeps_labels(corpus, output, cli):
    catalog_option = f"--catalog=rerun+http://127.0.0.1:{find_free_port()}"
    result = cli("run", corpus, "--out", output.root, "--force", catalog_option)
    assert (result.exit_code, result.executed_stages) == (75, [])
    result = cli("stage", "publish", "--out", output.root, "--batch", output.segment, catalog_option)
    assert (result.exit_code, output.read_record("outcome")["status"]) == (75, "labelled")
    assert "is labelled, but not registered" in result.err


@pytest.mark.parametrize(
    ("option", "phrase"),
    [
        ("--host=everywhere", "an IP address"),
        ("--port=70000", "1 to 65535"),
        ("--cache-gb=-1", "0 or more"),
        ("--interval=nan", "above 0"),
        ("--segment=../a", "not a segment id"),
        ("--layer=dpeth", "choose from"),
        ("--catalog=127.0.0.1:51234", "rerun+http://HOST:PORT"),
        ("--catalog=rerun+http://127.0.0.1:1", "can be combined only with"),
    ],
)
def test_rejects_invalid_option(tmp_path, cli, option, phrase):
    publish_stub_segment(tmp_path, "a")
    cli("serve", tmp_path, "--port=0", option).assert_input_error(phrase)


def test_rejects_missing_directory_and_busy_port(tmp_path, cli):
    cli("serve", tmp_path / "absent").assert_input_error("absent", "create the directory")
    with rr.server.Server(temporary=True) as other_catalog:
        cli("serve", tmp_path, "--port", other_catalog.url().rpartition(":")[2]).assert_input_error("in use", "--port")


def test_documented_commands_and_query_work(corpus, tiny_output, tmp_path, monkeypatch, cli, capsys):
    """test_view.py runs the manual's first code block."""
    output = tiny_output.copy(tmp_path / "demo")
    shutil.copytree(corpus, output.root / "scans")
    monkeypatch.chdir(tmp_path)
    _, serve_command, *other_blocks = re.findall(r"```sh\n(.*?)```", MANUAL.replace("sim-0", output.segment), re.DOTALL)
    with start_serve_process(*shlex.split(serve_command)[2:], log_path=tmp_path / "log") as (_, url):
        for command in "".join(other_blocks).replace("rerun+http://127.0.0.1:51234", url).splitlines():
            assert cli(*shlex.split(command)[1:]).exit_code == 0
        (query,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
        exec(query.replace("rerun+http://127.0.0.1:51234", url), {})
    assert f"segment_id={output.segment}" in capsys.readouterr().out
