"""The package as users install it. Its dependencies come from the test's own environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import TINY_OPTIONS

ROOT = Path(__file__).parents[1]


def run_command(*command, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the working tree, symbolic links included."""
    directory = tmp_path_factory.mktemp("checkout") / "splatlabel"
    shutil.copytree(ROOT, directory, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "out", "demo"))
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m."]):
        run_command("git", *command, cwd=directory)
    return directory


def install_package(requirement, site):
    options = ["--no-deps", "--no-build-isolation", "--no-compile", "--target", site]
    run_command(sys.executable, "-m", "pip", "install", *options, requirement)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"splatlabel", "bin"}
    return site


def read_installed_files(site):
    paths = [*site.glob("splatlabel/**/*"), *site.glob("bin/*")]
    return {path.relative_to(site): path.read_bytes() for path in paths if path.is_file()}


def copy_kernel_cache(package_directory):
    """Copy the kernels that earlier tests compiled, which saves a minute. The image tests start without a cache."""
    for path in (ROOT / "splatlabel").rglob("*.nb[ic]", recurse_symlinks=True):
        destination = package_directory / path.relative_to(ROOT / "splatlabel")
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination)


@pytest.fixture(scope="module")
def wheel_site(checkout, tmp_path_factory):
    """A read-only installation of the wheel, which is built by way of the sdist."""
    directory = tmp_path_factory.mktemp("wheel")
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, checkout)
    (wheel_path,) = directory.glob("*.whl")
    return install_package(wheel_path, directory / "site")


def test_git_installs_the_same_files_as_the_wheel(checkout, wheel_site, tmp_path):
    git_site = install_package(f"git+{checkout.as_uri()}", tmp_path / "site")
    assert read_installed_files(git_site) == read_installed_files(wheel_site)


def test_an_installed_copy_labels_a_scan_outside_the_checkout(wheel_site, corpus, tmp_path):
    site = shutil.copytree(wheel_site, tmp_path / "site")
    copy_kernel_cache(site / "splatlabel")
    subprocess_options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    module_path = run_command(
        sys.executable, "-c", "import splatlabel.stages.fit as fit; print(fit.__file__)", **subprocess_options
    )
    assert module_path.startswith(str(site))
    assert "labelled" in run_command(
        site / "bin/splatlabel", "run", corpus, "--out=out", "--preset=offline", *TINY_OPTIONS, **subprocess_options
    )
    assert "index.html" in run_command(site / "bin/splatlabel", "report", "out", **subprocess_options)
