"""The hyperparameters of `splatlabel finetune`. Each field is an option, and its docstring is the help text."""

from pydantic import Field

from splatlabel.common.pipeline.stage import Settings
from splatlabel.stages.depth import DepthSettings

_DEPTH_DEFAULTS = DepthSettings()


class FinetuneOptions(Settings):
    model: str = Field(_DEPTH_DEFAULTS.model, min_length=1)
    """PromptDA's Hub repository or directory, to start from."""
    network_size: int = Field(_DEPTH_DEFAULTS.network_size, ge=56, le=2016, multiple_of=14)
    """Long side of the input in pixels, as in depth.network_size."""
    steps: int = Field(2000, ge=1)
    """Number of optimiser steps."""
    batch_size: int = Field(8, ge=1)
    """Frames per step, over all processes."""
    learning_rate: float = Field(5e-5, gt=0)
    """Peak learning rate of the decoder; the backbone's is a tenth of it."""
    gradient_weight: float = Field(0.5, ge=0)
    """Weight of the loss on the depth's image gradients."""
    min_confidence: int = Field(128, ge=0, le=255)
    """Mask the labels below this confidence."""
    checkpoint_interval: int = Field(200, ge=1)
    """Steps between validations, each of which writes a checkpoint."""
    validation_frames: int = Field(100, ge=1)
    """Maximum number of frames to validate on."""
    seed: int = Field(0, ge=0)
    """Random seed for the order of the frames."""
