"""Label the scan `argv[1]` into `argv[2]` through the Python API, and print the process-wide state as JSON."""

import json
import logging
import os
import sys

# Imported before the first snapshot, since some of them set environment variables of their own.
import cv2
import numba
import open3d  # noqa: F401
import rerun
import torch  # noqa: F401
from huggingface_hub import constants

_SETTINGS = {"select.label_size": 128, "fit.steps": 2, "fit.image_size": 64, "evaluate.max_disagreement": 1}
_resolved_symbols = set()


def _record_symbol_lookup(event, arguments):
    if event == "ctypes.dlsym":
        _resolved_symbols.add(arguments[1])


def get_process_state():
    return {
        "environment": dict(os.environ),
        "has_called_mallopt": "mallopt" in _resolved_symbols,
        "opencv_log_level": cv2.utils.logging.getLogLevel(),
        "rerun_is_strict": rerun.strict_mode(),
        "numba_priority": numba.config.THREADING_LAYER_PRIORITY,
        "hub_telemetry_disabled": constants.HF_HUB_DISABLE_TELEMETRY,
    }


def main():
    sys.addaudithook(_record_symbol_lookup)
    states = {"initial": get_process_state()}
    import splatlabel
    from splatlabel.common.allocator import configure_allocator

    states["after_import"] = get_process_state()
    logger = logging.getLogger("splatlabel")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda _: states.update(during_run=get_process_state()))
    (result,) = splatlabel.run(sys.argv[1], out=sys.argv[2], preset="offline", settings=_SETTINGS, device="cpu")
    states["after_run"] = get_process_state()
    configure_allocator()  # positive control for `has_called_mallopt`
    states["after_configure_allocator"] = get_process_state()
    print(json.dumps({**states, "status": result.status, "threading_layer": numba.threading_layer()}))


if __name__ == "__main__":
    main()
