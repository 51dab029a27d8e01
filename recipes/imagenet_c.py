"""Adapt an ImageNet classifier to corrupted photos, and compare it with the unadapted model.

accelerate launch recipes/imagenet_c.py --data IMAGENET_C
accelerate launch recipes/imagenet_c.py --clean CLASS_FOLDERS --corruptions snow contrast --classes correlated
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import safetensors.torch
from accelerate.utils import gather_object
from PIL import Image
from torch import Tensor

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper
from hf_swiftta.benchmark import classification, imagenet, launch, methods
from hf_swiftta.benchmark.corruptions import CLEAN, EXTRA, STANDARD, centre_crop
from hf_swiftta.cli.arguments import positive
from hf_swiftta.hub import folder
from hf_swiftta.images import list_images, load_image, output_size, preprocess, resize, spread


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--data", type=Path, help="an ImageNet-C tree: <corruption>/<severity>/<wnid>/*.JPEG")
    data.add_argument("--clean", type=Path, help="clean photos in <wnid>/ folders, to corrupt on the fly")
    parser.add_argument("--model", default="google/vit-base-patch16-224", help="default: %(default)s")
    parser.add_argument("--source", type=Path, help="clean photos to calibrate on; the default model needs none")
    parser.add_argument(
        "--corruptions", nargs="+", choices=(*STANDARD, *EXTRA, CLEAN), default=STANDARD, metavar="NAME"
    )
    parser.add_argument("--severity", type=int, choices=range(1, 6), default=5)
    parser.add_argument("--domains", choices=("mixed", "continual"), default="mixed")
    parser.add_argument("--classes", choices=("independent", "correlated"), default="independent")
    parser.add_argument("--stay", type=float, default=0.95, help="the chance that a correlated class stays")
    parser.add_argument("--samples", type=positive, help="the stream's length (default: as many as there are photos)")
    parser.add_argument("--batch-size", type=positive, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="a folder for results.json, report.md and the bank")
    launch.add_common_flags(parser, ["source", *methods.OURS])
    args = parser.parse_args()
    if not 0 <= args.stay < 1:
        parser.error(f"--stay must be from 0 to below 1, got {args.stay}")
    if args.resume and not args.output:
        parser.error("--resume needs --output")
    return args


def make_stream(args: argparse.Namespace) -> imagenet.Stream:
    if args.data:
        photos = imagenet.corrupted_folders(args.data, args.corruptions, args.severity)
    else:
        photos = dict.fromkeys(args.corruptions, imagenet.class_folders(args.clean))
    samples = imagenet.order(
        photos,
        args.samples or max(map(len, photos.values())),
        continual=args.domains == "continual",
        class_stay=args.stay if args.classes == "correlated" else None,
        seed=args.seed,
    )
    return imagenet.Stream(samples, None if args.data else args.severity)


def main() -> None:
    args = parse()
    fields, banked, stream = launch.method_fields(args), launch.bank_method(args), make_stream(args)
    accelerator = launch.accelerator()

    def load(config: SwiTTAConfig) -> SwiTTAWrapper:
        wrapper = SwiTTAWrapper.from_pretrained(args.model, config=config).to(accelerator.device)
        if wrapper.config.num_labels != len(imagenet.WNIDS):
            raise ValueError(f"{args.model} has {wrapper.config.num_labels} classes, but ImageNet has 1,000.")
        if (size := output_size(wrapper.image_processor)) is None:
            raise ValueError(f"{args.model} needs a preprocessor_config.json that gives a height and a width.")
        resize(wrapper.image_processor, *size)  # the stream's images are cropped already
        return wrapper

    # Everything that can be refused is, before the first image.
    built = {name: methods.build(name, own, args.seed, load) for name, own in fields.items()}
    processor = load(SwiTTAConfig()).image_processor
    for method in built.values():
        if isinstance(method, methods.SwiTTA) and args.source:
            with accelerator.autocast():
                method.wrapper.calibrate(centre_crop(load_image(p)) for p in spread(list_images(args.source), 512))
        elif isinstance(method, methods.SwiTTA) and not method.wrapper.is_calibrated:
            raise ValueError(f"No calibration ships for {args.model}. Name a folder of clean photos with --source.")

    def convert(image: Image.Image) -> Tensor:
        return preprocess(processor, image).to(accelerator.device)

    done = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in list(built)[accelerator.process_index :: accelerator.num_processes]:
            method = built[name]
            own = (
                (method.wrapper.swiftta_config, args.batch_size, args.source)
                if isinstance(method, methods.SwiTTA)
                else ()
            )
            job = launch.job_name(name, args.model, stream, accelerator.mixed_precision, own)
            place = Path(args.output or scratch, "jobs", job)
            if not (args.resume and (place / "trace.safetensors").exists()):
                with accelerator.autocast():
                    trace = classification.run(method, stream, convert, args.batch_size, name)
                place.mkdir(parents=True, exist_ok=True)
                method.save(place)
                folder.write_atomically(place / "trace.safetensors", safetensors.torch.save(trace))
            trace = safetensors.torch.load((place / "trace.safetensors").read_bytes())
            done.append((name, trace, folder.read(place) if name == banked else None))
    results = {name: (trace, bank) for name, trace, bank in gather_object(done)}

    if accelerator.is_main_process:
        rows = classification.score(stream, {name: results[name][0] for name in built})
        kind = f"the files in {args.data.name}" if args.data else "photos corrupted on the fly (not ImageNet-C's files)"
        title = (
            f"{len(stream.samples)} images from {kind}: severity {args.severity}, {args.domains} domains, "
            f"{args.classes} classes, batch {args.batch_size}, seed {args.seed}."
        )
        report = f"{title}\n\n{classification.report(rows)}"
        print(report)
        if args.output:
            launch.write_results(args, accelerator, {"methods": rows}, report)
        if banked:
            about = f"{len(stream.samples)} corrupted photos, {args.domains} domains, {args.classes} classes"
            figures = {f"Error (%) on {about}: {name}": rows[name]["error"] for name in ("source", banked)}
            launch.publish(args, results[banked][1], figures)
    accelerator.end_training()


if __name__ == "__main__":
    launch.run(main)
