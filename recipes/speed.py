"""What adapting costs, in plain forward passes of the same model, interleaved in one run.

python recipes/speed.py --domains 1 16
python recipes/speed.py --model SEGFORMER --size 540 960 --batch-size 1 --domains 1
"""

from __future__ import annotations

import argparse
import resource
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.benchmark import launch
from hf_swiftta.cli.arguments import positive
from hf_swiftta.hub.card import table
from hf_swiftta.images import output_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--size", nargs=2, type=positive, metavar=("H", "W"), help="default: the processor's")
    parser.add_argument("--batch-size", type=positive, default=16)
    parser.add_argument("--domains", nargs="+", type=positive, default=[1, 16], help="how many a batch holds")
    parser.add_argument("--repeats", type=positive, default=5)
    args = parser.parse_args()
    device = launch.accelerator().device
    model = SwiTTAWrapper.from_pretrained(args.model).to(device)
    size = args.size or output_size(model.image_processor)
    if size is None:
        raise ValueError(f"{args.model} has no size of its own. Give --size H W.")
    torch.manual_seed(0)
    if not model.is_calibrated:
        model.calibrate(torch.randn(8, 3, *size) * torch.rand(8, 1, 1, 1))

    # Time does not depend on what an image shows. So a domain is a tiled pattern, which the router tells from others.
    patterns = torch.randn(max(args.domains), 3, 4, 4).repeat(1, 1, size[0] // 4 + 1, size[1] // 4 + 1)

    def batch(domains: int) -> torch.Tensor:
        pixels = patterns[torch.arange(args.batch_size) % domains, :, : size[0], : size[1]]
        return (pixels + 0.02 * torch.randn_like(pixels)).to(device)

    def serve(mode: str, pixels: torch.Tensor) -> torch.Tensor:
        model.mode = mode  # type: ignore[assignment]
        return model(pixel_values=pixels).expert_ids

    for _ in range(20):
        if serve("adapt", batch(max(args.domains))).all():
            break
    else:
        raise ValueError("The router did not give every pattern an expert, so there is no learning to time.")

    cases: dict[str, tuple[int, Callable[[torch.Tensor], object]]] = {
        "plain forward": (1, torch.no_grad()(model.model))
    }
    cases |= {f"learning, {count} domains": (count, partial(serve, "adapt")) for count in args.domains}
    cases["frozen"] = (max(args.domains), partial(serve, "frozen"))
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    experts = dict.fromkeys(cases, 0)
    for _ in range(args.repeats):
        for name, (domains, call) in cases.items():
            pixels = batch(domains)
            start = time.perf_counter()
            result = call(pixels)
            if device.type == "cuda":
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
            experts[name] = len(result.unique()) if isinstance(result, torch.Tensor) else 0

    rows = []
    for name, times in seconds.items():
        ratios = [own / plain for own, plain in zip(times, seconds["plain forward"], strict=True)]
        cost = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, experts[name], f"{statistics.median(times) / args.batch_size:.3f}", cost])
    print(f"{args.model}, batch {args.batch_size}, {size[1]} x {size[0]}, {device}, {torch.get_num_threads()} threads")
    print(table(["Case", "Experts in a batch", "Seconds an image", "Plain forwards: median (range)"], rows))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Peak memory: {(torch.cuda.max_memory_allocated() if device.type == 'cuda' else resident) / 1e9:.1f} GB")


if __name__ == "__main__":
    launch.run(main)
