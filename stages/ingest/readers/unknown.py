"""The last reader, which reports a directory that has colour and depth but none of the supported layouts."""

from splatlabel.common.errors import InputError
from splatlabel.stages.ingest.capture import Capture
from splatlabel.stages.ingest.directory import Directory

LAYOUT_REMEDY = (
    "give an export of Stray Scanner, Polycam, Record3D or 3D Scanner App; transforms.json with depth; a scan of "
    "ARKitScenes, ScanNet, ScanNet++, 7-Scenes, 3DMatch, TUM RGB-D or Replica; a corpus; or the plain layout of "
    "images/, depth/ and poses.csv (docs/sources.md describes them)"
)


def is_export(directory: Directory) -> bool:
    has_colour = directory.has_any("images", "image", "rgb", "rgb.mp4", "color", "colour")
    return has_colour and directory.has_any("depth", "depths")


def read_capture(directory: Directory) -> Capture:
    raise InputError(f"{directory.url}: its layout is unknown, or its file of poses is missing", LAYOUT_REMEDY)
