"""`splatlabel view`: one scan in the Rerun viewer, in a window or as a screenshot."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rerun as rr

from splatlabel.catalog import blueprint, server
from splatlabel.catalog.address import DEFAULT_DATASET
from splatlabel.catalog.layer_files import MissingLayersError, read_published_segment
from splatlabel.catalog.registration import SegmentRegistration, register_layers
from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.pipeline.segment_ids import validate_segment_id
from splatlabel.common.progress import log
from splatlabel.common.rrd.entities import TIMELINE
from splatlabel.common.storage.store import Store
from splatlabel.viewer.initial_view import compute_initial_view
from splatlabel.viewer.screenshot_file import require_replaceable_screenshot, write_screenshot

_VIEWER_HOST = "127.0.0.1"
_SCREENSHOT_SIZE = "1920x1080"
_STARTUP_TIMEOUT_S = 60
_RENDER_TIMEOUT_S = 90
_STABLE_SCREENSHOT_COUNT = 3
_LOG_TAIL_LENGTH = 400


@dataclass(frozen=True, kw_only=True)
class ViewerProcess:
    viewer: rr.Viewer
    process: subprocess.Popen[bytes]


def view_scan(uri: str, segment: str, *, time_s: float | None = None) -> None:
    """Show `segment` in a window, and return when the window is closed."""
    if not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise InputError(
            "there is no display", "use --screenshot FILE, or `splatlabel serve` with a viewer on another machine"
        )
    with _open_in_viewer(uri, segment, time_s=time_s, headless=False) as viewer_process, suppress(KeyboardInterrupt):
        if exit_code := viewer_process.process.wait():
            raise RuntimeError(f"exit code {exit_code}")


def save_screenshot(uri: str, segment: str, path: Path, *, time_s: float | None = None) -> None:
    """Render `segment` in a headless viewer, and write the PNG to `path`."""
    if path.suffix.lower() != ".png" or not path.parent.is_dir() or path.is_dir():
        raise InputError(f"--screenshot {path}: invalid output path", "pass a .png file in an existing directory")
    require_replaceable_screenshot(path)
    with _open_in_viewer(uri, segment, time_s=time_s, headless=True) as viewer_process:
        write_screenshot(path, capture_stable_screenshot(viewer_process.viewer))


def capture_stable_screenshot(viewer: rr.Viewer) -> bytes:
    """Return a PNG once consecutive screenshots are identical.

    The viewer fetches and decodes in the background, and does not signal completion.
    """
    deadline_s = time.monotonic() + _RENDER_TIMEOUT_S
    screenshots: deque[bytes] = deque(maxlen=_STABLE_SCREENSHOT_COUNT)
    with tempfile.TemporaryDirectory(prefix="splatlabel-") as temporary_directory:
        path = Path(temporary_directory, "view.png")
        while len(screenshots) < _STABLE_SCREENSHOT_COUNT or len(set(screenshots)) > 1:
            if time.monotonic() > deadline_s:
                log.warning("warning: the viewer still renders after %d s, so a panel may be empty", _RENDER_TIMEOUT_S)
                break
            time.sleep(0.3)
            viewer.save_screenshot(str(path))
            screenshots.append(path.read_bytes())
    return screenshots[-1]


@contextmanager
def _open_in_viewer(uri: str, segment: str, *, time_s: float | None, headless: bool) -> Iterator[ViewerProcess]:
    """Start a viewer on `segment`. It reads from a private catalog, so it loads only what it displays."""
    with (
        tempfile.TemporaryDirectory(prefix="splatlabel-") as temporary_directory,
        server.start_rerun_server() as catalog,
    ):
        files = _fetch_layers(Store(uri), validate_segment_id(segment), Path(temporary_directory))
        time_ns, initial_view = compute_initial_view(files, time_s=time_s)
        dataset = catalog.client().create_dataset(DEFAULT_DATASET)
        register_layers(dataset, [SegmentRegistration(segment=segment, files=files)])
        blueprint.install_blueprint(dataset, blueprint.ViewerLayout.from_layers(files, initial_view))
        with _launch_viewer(Path(temporary_directory), headless=headless) as viewer_process:
            viewer = viewer_process.viewer
            viewer.open(dataset.segment_url(segment))
            _wait_until_loaded(viewer)
            viewer.set_time(TIMELINE, duration=np.timedelta64(time_ns, "ns"), play_state="paused")
            yield viewer_process


def _wait_until_loaded(viewer: rr.Viewer) -> None:
    deadline_s = time.monotonic() + _STARTUP_TIMEOUT_S
    while viewer.get_state().loading and time.monotonic() < deadline_s:
        time.sleep(0.2)


def _fetch_layers(store: Store, segment: str, download_directory: Path) -> dict[str, Path]:
    """Return the local files by layer name. Unavailable source layers are logged and omitted."""
    published = read_published_segment(store, segment)
    derived_layers = published.get_derived_layers(published.layers)
    if derived_layers.download_bytes:
        log.info("%s: downloading %.0f MB of labels, and the scan", segment, derived_layers.download_bytes / 1e6)
    files = derived_layers.fetch_files(download_directory)
    try:
        if source_layers := published.get_source_layers():
            files |= source_layers.fetch_files(download_directory)
    except MissingLayersError as error:
        log.warning("warning: %s: %s", segment, error)
    return files


@contextmanager
def _launch_viewer(temporary_directory: Path, *, headless: bool) -> Iterator[ViewerProcess]:
    """Start a viewer process, and kill it on exit.

    `rr.spawn` neither waits for the window to close nor reports why a viewer failed to start.
    """
    with socket.create_server((_VIEWER_HOST, 0)) as listener:
        _, port = listener.getsockname()
    command = [sys.executable, "-m", "rerun_cli", f"--port={port}", "--hide-welcome-screen", "--expect-data-soon"]
    if headless:
        command += ["--headless", f"--window-size={_SCREENSHOT_SIZE}"]
    # A temporary state directory stops the viewer from persisting the address of the private catalog.
    environment = os.environ | {"RERUN_APP_ONLY": "true", "XDG_DATA_HOME": str(temporary_directory / "state")}
    log_path = temporary_directory / "viewer.log"
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file, start_new_session=True)
    try:
        yield ViewerProcess(viewer=_connect_to_viewer(process, port), process=process)
    except (RuntimeError, OSError) as error:
        log_tail = " ".join(log_path.read_text(errors="replace").split())[-_LOG_TAIL_LENGTH:]
        raise SplatlabelError(
            f"the Rerun viewer failed ({error}; {log_tail})",
            "install a Vulkan driver, such as Debian's mesa-vulkan-drivers with libvulkan1",
        ) from error
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _connect_to_viewer(process: subprocess.Popen[bytes], port: int) -> rr.Viewer:
    deadline_s = time.monotonic() + _STARTUP_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline_s:
        with suppress(ConnectionError), socket.create_connection((_VIEWER_HOST, port)):
            return rr.Viewer.connect(f"rerun+http://{_VIEWER_HOST}:{port}/relay")
        time.sleep(0.1)
    raise RuntimeError("it did not start")
