"""The archived store of format version 1."""

from pathlib import Path

ARCHIVE = Path(__file__).parents[1] / "data/store_v1.tar.xz"
SEGMENT = "kitchen-ffd1b1d5"
ARCHIVE_VERSIONS = {"ingest": 2, "select": 3, "depth": 2, "normals": 1, "fuse": 4, "fit": 3, "render": 3}
ARCHIVE_VERSIONS |= {"evaluate": 4, "publish": 3}
"""The version of each stage that wrote the archive."""
ARCHIVE_RENDER_UPSTREAM = ("select", "normals", "fuse", "fit")
