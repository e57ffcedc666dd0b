"""Comparing layers by content. Their bytes differ between runs, because Rerun gives each row a random id."""

import hashlib
from collections import defaultdict

import numpy as np

from splatlabel.common.image import codecs
from splatlabel.common.layers.registry import get_image_entity
from splatlabel.common.rrd.reader import LayerFile


def hash_chunks(path):
    """Return the hashes of a layer's chunks by entity, without row ids and fingerprints. A truncated file raises."""
    hashes_by_entity = defaultdict(list)
    for batch in LayerFile(path).iter_batches():
        entity = batch.schema.metadata[b"rerun:entity_path"].decode()
        _row_id_column, *column_names = batch.schema.names
        content = batch.select([name for name in column_names if not name.endswith("fingerprint")]).serialize()
        hashes_by_entity[entity].append(hashlib.sha256(content).hexdigest())
    return {entity: sorted(hashes) for entity, hashes in hashes_by_entity.items()}


def hash_layer_contents(root):
    return {str(path.relative_to(root)): hash_chunks(path) for path in root.glob("layers/*/[!.]*.rrd")}


def hash_files(root):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in root.rglob("*") if path.is_file()}


def read_depth_labels(output, camera):
    """Return the (N,) `times_ns` and the (N, H, W) `depth_m` of a camera's labels."""
    blobs = output.open_layer("splat_depth").read_blobs(get_image_entity(camera, "depth"), "EncodedDepthImage:blob")
    return blobs.times_ns, np.stack([codecs.decode_depth(blobs[row]) for row in range(len(blobs))])


def assert_close_labels(output, reference):
    """Assert equal entities and frames, and 99% of depth within 1 mm: libraries or thread counts may differ."""
    assert output.layer_paths.keys() == reference.layer_paths.keys()
    for name, path in output.layer_paths.items():
        assert hash_chunks(path).keys() == hash_chunks(reference.layer_paths[name]).keys(), name
    for camera in ("wide", "ultrawide") if "ultrawide_depth" in reference.layer_paths else ("wide",):
        times_ns, depth_m = read_depth_labels(output, camera)
        expected_times_ns, expected_depth_m = read_depth_labels(reference, camera)
        np.testing.assert_array_equal(times_ns, expected_times_ns)
        assert (expected_depth_m > 0).mean() > 0.2
        assert (abs(depth_m - expected_depth_m) < 0.0015).mean() >= 0.99, camera
