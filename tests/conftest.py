"""Shared fixtures. Rerun and Open3D are imported only inside them, since a GPU host may have neither."""

import os
import tarfile
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

import pytest

from splatlabel.cli import main
from splatlabel.common.process_settings import set_environment_defaults
from splatlabel.config import serialization
from splatlabel.config.stages import STAGES
from tests.support.runs import (
    QUICK_OPTIONS,
    SMALL_OPTIONS,
    SMALL_SCAN,
    TINY_OPTIONS,
    CliResult,
    PipelineOutput,
    run_pipeline,
    simulate_minimal_scans,
)
from tests.support.stored_data import ARCHIVE, ARCHIVE_RENDER_UPSTREAM, ARCHIVE_VERSIONS

# No test depends on the network, except the one that downloads the real checkpoints in a subprocess.
os.environ["HF_HUB_OFFLINE"] = "1"
# `main` does this too, but tests and the other conftest.py files import the libraries before calling it.
set_environment_defaults()


def pytest_addoption(parser):
    parser.addoption(
        "--shared", type=Path, help="directory with captures/, scans/ and argo/; adds the tests in tests/shared"
    )
    parser.addoption("--require-cuda", action="store_true", help="fail instead of skipping when there is no GPU")


def pytest_ignore_collect(collection_path, config):
    """Collect the image and cluster tests only if their directory is named, as `make` does after their setup."""
    ignored_names = ["images", "cluster", *([] if config.getoption("shared") else ["shared"])]
    return collection_path in [Path(__file__).parent / name for name in ignored_names] or None


@pytest.fixture
def cli(capsys):
    """A function that runs the command line in this process and returns its `CliResult`."""

    def run_cli(*arguments):
        capsys.readouterr()
        return CliResult(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run_cli


@pytest.fixture
def set_stage_versions(monkeypatch):
    """A function that overrides the `version` of stages, by name, until the test ends."""

    def set_versions(versions):
        for name, version in versions.items():
            monkeypatch.setitem(STAGES, name, replace(STAGES[name], version=version))
        if versions.get("render") == ARCHIVE_VERSIONS["render"]:
            monkeypatch.setitem(STAGES, "render", replace(STAGES["render"], upstream=ARCHIVE_RENDER_UPSTREAM))
        serialization._compute_cached_recipe_hash.cache_clear()

    yield set_versions
    serialization._compute_cached_recipe_hash.cache_clear()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A corpus that holds `SMALL_SCAN`."""
    from splatlabel.simulate.scan import simulate_scan

    root = tmp_path_factory.mktemp("corpus")
    simulate_scan(str(root), SMALL_SCAN)
    return root


@pytest.fixture(scope="session")
def three_scan_corpus(tmp_path_factory):
    return simulate_minimal_scans(tmp_path_factory.mktemp("three"), 3)


@pytest.fixture(scope="session")
def labelled_output(corpus, tmp_path_factory):
    return run_pipeline(corpus, tmp_path_factory.mktemp("labelled"), ["--preset", "offline", *SMALL_OPTIONS])


@pytest.fixture(scope="session")
def tiny_output(corpus, tmp_path_factory):
    return run_pipeline(corpus, tmp_path_factory.mktemp("tiny"), ["--preset", "offline", *TINY_OPTIONS])


@pytest.fixture
def output(tiny_output, tmp_path):
    """A writable copy of a finished run with `TINY_OPTIONS`."""
    return tiny_output.copy(tmp_path / "out")


@pytest.fixture
def store_directory(tmp_path):
    """The archived store of format version 1, which has no signatures. Its source is the export `../kitchen`."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "store"


@pytest.fixture(scope="session")
def scene():
    from tests.support import exports

    return exports.create_scene()


@pytest.fixture(scope="session")
def get_export_path(scene, tmp_path_factory):
    """A function that returns the path of `scene` in the named export format. The files are shared and read-only."""
    from tests.support.exports import FORMATS

    return cache(lambda name: FORMATS[name].write(tmp_path_factory.mktemp("exported") / "kitchen", scene))


@pytest.fixture
def run_selection(cli, tmp_path):
    """A function that runs `ingest` and `select` on one capture and returns the `PipelineOutput`."""
    run_indices = count()

    def run_ingest_and_select(source, *options):
        root = tmp_path / f"selected-{next(run_indices)}"
        for stage in ("ingest", "select"):
            result = cli("stage", stage, source, "--out", root, *QUICK_OPTIONS, "--min-frames=5", *options)
            assert result.exit_code == 0, result.err
        (segment,) = (root / "segments").iterdir()
        return PipelineOutput(root, segment.name)

    return run_ingest_and_select


@pytest.fixture(scope="session")
def scannerapp_export(tmp_path_factory):
    """A 3D Scanner App export, shared and read-only."""
    from tests.support import exports

    scene = exports.create_scene(frame_count=42, period_s=1 / 6)
    return exports.write_scannerapp(tmp_path_factory.mktemp("export") / "All_Data", scene, jpeg_interval=3)


@pytest.fixture(scope="session")
def scannerapp_output(scannerapp_export, tmp_path_factory):
    return run_pipeline(scannerapp_export, tmp_path_factory.mktemp("ingested"), QUICK_OPTIONS)


@pytest.fixture(scope="session")
def s3(corpus, tmp_path_factory):
    """A MinIO on loopback, with the corpus at s3://bucket/scans."""
    from tests.support.minio import start_minio

    with start_minio(tmp_path_factory.mktemp("minio")) as server:
        server.upload(corpus, "bucket/scans")
        yield server


@pytest.fixture(scope="session")
def weights_directory(tmp_path_factory):
    """A directory of checkpoints with random weights for the real small architectures."""
    from tests.support import random_weights

    root = tmp_path_factory.mktemp("weights")
    random_weights.create_promptda("small").save_pretrained(root / "promptda")
    random_weights.save_moge(root / "moge", random_weights.create_moge_config("small"))
    return root
