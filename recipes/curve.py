"""Accuracy against cost, from the outputs of imagenet_c.py, cifar_c.py, own_data.py or acdc.py. A panel a model.

python recipes/curve.py outputs/vit-* outputs/roads-* -o curve.png
"""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmark import launch
from benchmark.reports import curve


def parse() -> argparse.Namespace:
    parser = launch.parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="OUTPUT", help="folders or JSON; one stream a model")
    parser.add_argument("-o", "--output", type=Path, default=Path("curve.png"), help="default: %(default)s")
    return parser.parse_args()


def main() -> None:
    args = parse()
    curve.draw(curve.read(args.runs)).savefig(args.output, dpi=100)


if __name__ == "__main__":
    launch.run(main)
