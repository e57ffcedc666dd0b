"""Building stores of many scans from copies of one."""

import shutil
from dataclasses import replace

from splatlabel.common.layers.index import ScanIndex
from splatlabel.common.storage.keys import get_index_key


def copy_scan(output, root, segment, *, frame_names=None, **summary_fields):
    """Copy the layers, splat and index of `output` to the store `root` as `segment`, and return `root`.

    `frame_names` replaces the wide frames' names. `summary_fields` override the index's summary, whose flags are
    otherwise cleared.
    """
    for path in [*output.layer_paths.values(), *output.root.glob(f"splats/{output.segment}.*")]:
        destination = root / path.relative_to(output.root).with_stem(segment)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, destination)
    index = ScanIndex.parse((output.root / get_index_key(output.segment)).read_bytes(), "")
    index = replace(index, summary=index.summary.model_copy(update={"flags": [], **summary_fields}))
    if frame_names:
        index = replace(index, frame_names={**index.frame_names, "wide": frame_names})
    index_path = root / get_index_key(segment)
    index_path.parent.mkdir(parents=True, exist_ok=True)
    index.save(index_path)
    return root
