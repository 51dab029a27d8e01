"""The model that the flags describe."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..arguments import device
from ..config import MAX_SIDE
from ..media.processors import resized
from ..wrapper import SwiTTAWrapper


def load(args: argparse.Namespace) -> SwiTTAWrapper:
    place = device(args.device)
    where = {"revision": args.revision, "subfolder": args.subfolder, "base_model": args.base_model}
    model = SwiTTAWrapper.from_pretrained(args.model, dtype=args.dtype, **where, **dict(args.set)).to(place)
    if model.image_processor is None:
        raise ValueError(f"{args.model} has no image processor. Add the model's preprocessor_config.json to it.")
    if args.size or args.shortest_edge:
        _resize(model, args)
    return model


def _resize(model: SwiTTAWrapper, args: argparse.Namespace) -> None:
    flag, asked = ("--size", args.size) if args.size else ("--shortest-edge", [args.shortest_edge])
    processor = resized(model.image_processor, *asked)
    if (side := max(dict(processor.size).values())) > MAX_SIDE:  # no bank with it would load
        raise ValueError(f"{flag} allows a side of {side} pixels, and the limit is {MAX_SIDE}.")
    model.image_processor = processor


def ready(args: argparse.Namespace) -> SwiTTAWrapper:
    """The model, calibrated and in its mode."""
    model = load(args)
    if args.calibrate and model.experts:
        raise ValueError(f"{args.model} is calibrated and has experts. Leave out --calibrate.")
    if args.calibrate:
        model.calibrate(args.calibrate)
    if not model.is_calibrated and args.mode != "disabled":
        raise ValueError(f"{args.model} has no calibration. Add --calibrate FOLDER_OF_CLEAN_IMAGES.")
    model.mode = args.mode
    return model


def restored(args: argparse.Namespace, bank: Path) -> SwiTTAWrapper:
    """The model from a bank that was saved under the same flags."""
    model = SwiTTAWrapper.from_pretrained(bank, mode=args.mode, base_model=args.base_model)
    return model.to(device(args.device))
