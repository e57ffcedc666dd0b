"""The user's masks in `masks/`."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from splatlabel.common.errors import InputError
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.views import Views
from splatlabel.common.storage.store import Store
from splatlabel.discovery.source_versions import VersionReader
from splatlabel.discovery.sources import discover_sources
from splatlabel.stages.ingest.content import hash_capture
from splatlabel.stages.ingest.directory import Directory
from splatlabel.stages.ingest.masks import UserMasks, decode_mask
from splatlabel.stages.ingest.readers import find_reader
from tests.support.exports import FORMATS

MASK = np.zeros((48, 64), bool)
MASK[11:30, 5:27] = True
LEVELS = MASK * np.uint8(255)


def create_palette_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


def write_masks(directory, masks_by_name):
    (directory / "masks").mkdir(exist_ok=True)
    for name, mask in masks_by_name.items():
        Image.fromarray(mask).save(directory / "masks" / name)


def read_capture(path):
    (source,) = discover_sources(str(path), [])
    directory = Directory(Store(source.uri))
    return find_reader(directory).read_capture(directory)


def read_masks(path, polarity="auto"):
    return {frame.name: mask for frame, mask in UserMasks(read_capture(path), (320, 240), polarity).iter_masks()}


@pytest.fixture
def copy_export(get_export_path, tmp_path):
    return lambda name: shutil.copytree(get_export_path(name), tmp_path / "scan")


@pytest.mark.parametrize(
    ("image_format", "image"),
    [
        ("PNG", Image.fromarray(MASK)),
        ("PNG", Image.fromarray(MASK.astype(np.uint8))),
        ("PNG", Image.fromarray(MASK.astype(np.uint16))),
        ("PNG", Image.fromarray(MASK * np.uint16(256))),
        ("PNG", Image.fromarray(MASK[..., None] * np.uint8([0, 0, 1]))),
        ("PNG", Image.fromarray(LEVELS).convert("RGBA")),
        ("PNG", Image.fromarray(MASK[..., None] * np.uint8([0, 0, 0, 128]))),
        ("PNG", Image.fromarray(np.dstack([np.full_like(LEVELS, 255), LEVELS]))),
        ("PNG", create_palette_image(MASK, [0, 0, 0, 128, 0, 0])),
        ("PNG", create_palette_image(MASK, [68, 1, 84, 253, 231, 36])),
        ("PNG", create_palette_image(~MASK, [255, 255, 255, 0, 0, 0])),
        ("JPEG", Image.fromarray(LEVELS)),
        ("TIFF", Image.fromarray(MASK.astype(np.float32))),
        ("BMP", Image.fromarray(MASK)),
    ],
)
def test_decodes_image_encodings(image_format, image):
    image.save(stream := io.BytesIO(), image_format)
    np.testing.assert_array_equal(decode_mask("mask", stream.getvalue()), MASK)


def test_decodes_numpy_array():
    np.save(stream := io.BytesIO(), MASK[None])
    np.testing.assert_array_equal(decode_mask("0.npy", stream.getvalue()), MASK)


@pytest.mark.parametrize("name", ["stray", "polycam", "record3d-exr", "scannerapp", "arkitscenes", "plain"])
def test_masks_match_frames_and_change_digest_and_version_tag(name, scene, get_export_path, tmp_path):
    directory = shutil.copytree(get_export_path(name), tmp_path / get_export_path(name).name)

    def compute_identity():
        (source,) = discover_sources(str(directory), [])
        digest = hash_capture(read_capture(directory), tmp_path).digest
        return source.segment, digest, VersionReader("").read_version(source, ()).tag

    first_name, second_name = (FORMATS[name].get_frame_name(scene, index) for index in (3, 10))
    identities = [compute_identity()]
    write_masks(directory, {f"{first_name}.png": LEVELS})
    identities.append(compute_identity())
    write_masks(directory, {f"{second_name.removesuffix('.jpg').removesuffix('.png')}.PNG": LEVELS})
    identities.append(compute_identity())
    assert list(read_masks(directory)) == [first_name, second_name]
    assert [len(set(values)) for values in zip(*identities, strict=True)] == [1, 3, 3]


def test_views_read_masks_of_selected_frames(copy_export, run_selection):
    write_masks(directory := copy_export("stray"), {"2.png": LEVELS, "000005.png": LEVELS[::-1]})
    output = run_selection(directory)
    frames = output.load_selected_frames() + output.load_selected_frames("lidar")
    views = Views(None, frames)
    views.get_image_table = lambda stream: ImageTableReader(output.get_file_path("select", f"{stream}.parquet"))
    masks = [views.read_user_mask(frame) for frame in frames]
    assert [index for index, mask in enumerate(masks) if mask is not None] == [2, 5]
    np.testing.assert_array_equal([masks[2], masks[5]], [MASK, MASK[::-1]])
    assert "2 masks" in output.read_record("ingest")["facts"]["summary"]


def test_mostly_non_zero_masks_require_explicit_polarity(copy_export):
    write_masks(directory := copy_export("plain"), {"000001.jpg.png": ~LEVELS})
    with pytest.raises(InputError, match="non-zero on 86%"):
        read_masks(directory)
    np.testing.assert_array_equal(read_masks(directory, "zero_is_moving")["000001.jpg"], MASK)
    np.testing.assert_array_equal(read_masks(directory, "nonzero_is_moving")["000001.jpg"], ~MASK)


@pytest.mark.parametrize(
    ("masks_by_name", "phrase"),
    [
        ({"000023.png": LEVELS, "000024.png": LEVELS}, "000024.png: no frame has this name"),
        ({"1.png": LEVELS, "000001.png": LEVELS}, "masks of the same frame"),
        ({"000001.png": LEVELS.T}, "it is 48x64"),
        ({"000001.gif": LEVELS}, "it has no file with a suffix"),
    ],
)
def test_rejects_unmatched_masks_unless_ignored(copy_export, masks_by_name, phrase):
    write_masks(directory := copy_export("plain"), masks_by_name)
    with pytest.raises(InputError, match=phrase):
        read_masks(directory)
    assert read_masks(directory, "ignore") == {}
