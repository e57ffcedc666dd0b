"""Fine-tune PromptDA on the labels. Repeating the command resumes it, and `torchrun` distributes it over GPUs."""

import os
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path

from splatlabel.cli.commands import options
from splatlabel.common.errors import InputError
from splatlabel.finetuning.options import FinetuneOptions


def add_options(parser: ArgumentParser) -> None:
    options.add_store_argument(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="directory for the checkpoints and the model")
    for name, field in FinetuneOptions.model_fields.items():
        description = str(field.description).removesuffix(".")
        parser.add_argument(f"--{name.replace('_', '-')}", help=f"{description} (default: {field.default})")
    options.add_scan_filter_options(parser)
    parser.add_argument(
        "--val-segment", action="append", default=[], metavar="ID", help="validate on this scan; may be repeated"
    )
    parser.add_argument("--allow-upsampling", action="store_true", help="accept labels smaller than --network-size")
    parser.add_argument("--workers", type=int, default=2, metavar="N", help="data loading processes (default: 2)")
    default_device = os.environ.get("SPLATLABEL_DEVICE", "auto")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default=default_device)


def run(arguments: Namespace) -> int:
    from splatlabel.common.device import choose_device
    from splatlabel.common.progress import log
    from splatlabel.config.settings import validate_settings

    values = {name: value for name in FinetuneOptions.model_fields if (value := getattr(arguments, name)) is not None}
    finetune_options = validate_settings(FinetuneOptions, values, "--")
    if "://" in arguments.out:
        raise InputError(f"--out {arguments.out} is not a directory", "give a local or shared directory")
    if arguments.workers < 0:
        raise InputError(f"--workers {arguments.workers} is negative", "give 0 or more")
    with options.require_extra("finetune", extra="finetune"):
        from splatlabel.dataset.dataset import LabelDataset
        from splatlabel.finetuning.splits import split_frames
        from splatlabel.finetuning.trainer import Trainer, format_validation

    dataset = LabelDataset(
        arguments.uri,
        input="promptda",
        network_size=finetune_options.network_size,
        normals=False,
        min_confidence=finetune_options.min_confidence,
        allow_upsampling=arguments.allow_upsampling,
        split=arguments.split,
        segments=options.read_segment_ids(arguments) or None,
        where=arguments.where,
        allow_flags=arguments.allow_flag,
    )
    split = split_frames(dataset.frame_counts, dataset.splits, arguments.val_segment)
    device = choose_device(arguments.device)
    trainer = Trainer(dataset, split, finetune_options, device=device, worker_count=arguments.workers)
    is_main_process = trainer.accelerator.is_main_process
    if is_main_process:
        log.info("training on %d frames, and validating on %s", len(split.training_indices), split.description)
    output_directory = Path(arguments.out).expanduser()
    with warnings.catch_warnings():
        # DDP warns about the class token's gradient, whose strides differ only on axes of length 1.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        best_validation = trainer.run_training(output_directory).best_validation
    trainer.accelerator.end_training()
    if is_main_process:
        if not best_validation.step:
            log.warning("warning: no step lowered the validation L1, so the model has its initial weights")
        print(f"Best: {format_validation(best_validation)}")
        print(f"Use it with --set depth.model={output_directory.resolve() / 'model'}")
    return 0
