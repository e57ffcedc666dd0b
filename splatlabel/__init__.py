"""Dense, metric, multi-view-consistent depth and normal labels from iPhone LiDAR scans."""

from importlib import import_module
from typing import TYPE_CHECKING

_NAMES_BY_MODULE = {
    "api": ["run", "ScanResult"],
    "common.geometry.camera": ["Camera", "Pinhole"],
    "common.errors": ["InputError", "SplatlabelError", "TransientError"],
    "dataset.dataset": ["LabelDataset"],
    "dataset.frame": ["LabelledFrame", "Labels", "RenderedView"],
    "dataset.sample": ["Sample"],
    "dataset.scan": ["FrameInfo", "LabelledScan", "open_scan"],
    "finetuning.network": ["load_promptda"],
    "scoring.prediction": ["Prediction", "ScanFrame"],
    "scoring.result": ["ScoreResult"],
    "scoring.scorer": ["score"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if TYPE_CHECKING:
    from splatlabel.api import ScanResult as ScanResult
    from splatlabel.api import run as run
    from splatlabel.common.errors import InputError as InputError
    from splatlabel.common.errors import SplatlabelError as SplatlabelError
    from splatlabel.common.errors import TransientError as TransientError
    from splatlabel.common.geometry.camera import Camera as Camera
    from splatlabel.common.geometry.camera import Pinhole as Pinhole
    from splatlabel.dataset.dataset import LabelDataset as LabelDataset
    from splatlabel.dataset.frame import LabelledFrame as LabelledFrame
    from splatlabel.dataset.frame import Labels as Labels
    from splatlabel.dataset.frame import RenderedView as RenderedView
    from splatlabel.dataset.sample import Sample as Sample
    from splatlabel.dataset.scan import FrameInfo as FrameInfo
    from splatlabel.dataset.scan import LabelledScan as LabelledScan
    from splatlabel.dataset.scan import open_scan as open_scan
    from splatlabel.finetuning.network import load_promptda as load_promptda
    from splatlabel.scoring.prediction import Prediction as Prediction
    from splatlabel.scoring.prediction import ScanFrame as ScanFrame
    from splatlabel.scoring.result import ScoreResult as ScoreResult
    from splatlabel.scoring.scorer import score as score
else:
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> object:
        """Import the API lazily, so that the command line starts quickly and no stage needs another's extra."""
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'splatlabel' has no attribute {name!r}")
        return getattr(import_module(f"splatlabel.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
