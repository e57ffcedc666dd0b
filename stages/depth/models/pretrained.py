"""Loading a transformers checkpoint strictly."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.utils import logging

from splatlabel.common.models.checkpoints import make_checkpoint_error

_UNUSED_MODULE = "neck.fusion_stage.layers.0.residual_layer1."  # DPT's first fusion layer has no residual input


def read_pretrained_model(model_class: Any, checkpoint: str, directory: Path, kind: str) -> Any:
    """Return the model in `directory`, on the CPU in float32. `checkpoint` and `kind` describe it in errors."""
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        model, loading_info = model_class.from_pretrained(
            directory, dtype=torch.float32, use_safetensors=True, output_loading_info=True, trust_remote_code=False
        )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise make_checkpoint_error(checkpoint, f"not a valid {kind} checkpoint ({first_line})") from error
    # transformers would only warn, and leave these tensors randomly initialised.
    if missing_keys := [key for key in loading_info["missing_keys"] if not key.startswith(_UNUSED_MODULE)]:
        raise make_checkpoint_error(checkpoint, f"the {kind} checkpoint lacks {len(missing_keys)} tensors")
    return model.eval()
