"""The listing of an export's `masks/` directory. It decodes no image, so discovery can use it."""

from splatlabel.common.errors import InputError
from splatlabel.common.scan.frame_names import IMAGE_SUFFIXES
from splatlabel.common.scan.source import MASKS_DIRECTORY, get_app_parent_uri
from splatlabel.common.storage.archive import open_uri
from splatlabel.stages.ingest.directory import Directory, File


def list_mask_files(directory: Directory, *, require_images: bool = False) -> list[File]:
    """Return the images in `masks/`, which is in `directory` or, if an app named that directory, beside it.

    With `require_images`, raise an `InputError` if `masks/` has entries but none is an image.
    """
    masks = directory.open_subdirectory(MASKS_DIRECTORY)
    if masks is None and (parent_uri := get_app_parent_uri(directory.url)):
        masks = Directory(open_uri(parent_uri)).open_subdirectory(MASKS_DIRECTORY)
    if masks is None:
        return []
    files = [file for file in masks.iter_files() if file.name.lower().rpartition(".")[2] in IMAGE_SUFFIXES]
    if require_images and not files and not masks.is_empty:
        raise InputError(
            f"{masks.url}: it has no file with a suffix of {', '.join(IMAGE_SUFFIXES)}",
            "put one image per frame directly in it, or set ingest.mask_polarity=ignore to use no masks",
        )
    return sorted(files, key=lambda file: file.name.lower())
