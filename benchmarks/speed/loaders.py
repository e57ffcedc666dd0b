"""Throughput of `LabelDataset` and of Rerun's dataloader, in fully shuffled samples per second."""

import sys
import time
from collections.abc import Iterable
from importlib.util import find_spec
from itertools import chain, islice, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import splatlabel
from splatlabel.common.rrd import entities
from splatlabel.common.storage import keys

_BATCH_SIZE = 4
_WORKER_COUNT = 2

# Rerun uses only `pil_to_tensor` from torchvision, which is not compatible with every torch version.
if not find_spec("torchvision"):
    functional = SimpleNamespace(
        pil_to_tensor=lambda image: torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    )
    sys.modules |= {
        f"torchvision{submodule}": functional for submodule in ("", ".transforms", ".transforms.functional")
    }


def _measure_throughput(loader: Iterable[Any], batch_count: int) -> float:
    """Return samples per second, excluding the workers' startup."""
    batches = chain.from_iterable(repeat(loader))
    assert len(list(islice(batches, 2 * _WORKER_COUNT))) == 2 * _WORKER_COUNT
    start_s = time.monotonic()
    return _BATCH_SIZE * sum(1 for _ in islice(batches, batch_count)) / (time.monotonic() - start_s)


def _create_loader(dataset: Any, **options: Any) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        _BATCH_SIZE,
        shuffle=True,
        drop_last=True,
        num_workers=_WORKER_COUNT,
        persistent_workers=True,
        **options,
    )


def measure_label_dataset(store: str, segment: str) -> float:
    return _measure_throughput(
        _create_loader(splatlabel.LabelDataset(store, segments=[segment], allow_flags=["all"])), 150
    )


def measure_rerun_dataloader(store: str, segment: str, corpus: str, colour_source: str) -> float:
    """Decode the same images without further processing. `colour_source` is `video`, as in gauss-surf, or `jpeg`."""
    import rerun as rr
    from rerun.experimental import dataloader

    label_entity = entities.LABEL_PINHOLES["wide"]
    image_component = "EncodedImage:blob"
    component_paths = {
        "depth": f"{label_entity}/depth_splat:EncodedDepthImage:blob",
        "lidar": f"{entities.LIDAR_PINHOLE}/depth:EncodedDepthImage:blob",
        "lidar_confidence": f"{entities.LIDAR_PINHOLE}/confidence:{image_component}",
        **{name: f"{label_entity}/{name}:{image_component}" for name in ("normals_splat", "confidence", "rgb")},
    }
    fields = {name: dataloader.Field(path, decode=dataloader.ImageDecoder()) for name, path in component_paths.items()}
    if colour_source == "video":
        fields["rgb"] = dataloader.Field(
            f"{entities.get_video_entity('wide')}:VideoStream:sample", decode=dataloader.VideoFrameDecoder(codec="av1")
        )
    with rr.server.Server(temporary=True) as server:
        dataset = server.client().create_dataset("scans")
        for path in (*Path(store).glob(keys.get_layer_key("*", segment)), Path(corpus, f"video_wide/{segment}.rrd")):
            dataset.register([path.resolve().as_uri()], layer_name=path.parent.name).wait()
        samples = dataloader.RerunMapDataset(
            dataloader.DataSource(dataset),
            entities.TIMELINE,
            fields,
            timeline_sampling=dataloader.FixedRateSampling(10),
        )
        return _measure_throughput(_create_loader(samples, collate_fn=list, multiprocessing_context="spawn"), 30)


if __name__ == "__main__":
    measure_loader = measure_rerun_dataloader if sys.argv[3:] else measure_label_dataset
    print(measure_loader(*sys.argv[1:]))
