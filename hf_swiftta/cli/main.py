"""The `swiftta` command's flags, and its short subcommands."""

from __future__ import annotations

import argparse
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .._version import __version__
from ..arguments import check_writable, field_value, points, positive, seed
from ..evaluation.orders import ORDERS
from ..hub import card, folder, manifest, remote
from ..hub.format import Package
from ..media.urls import Url, is_url, refuse_url
from ..method.router import SOURCE
from ..tasks.detection import THRESHOLD
from ..wrapper import SwiTTAWrapper
from . import evaluate, export, inspecting, models, run
from .terminal import printable


def _entered(argv: Sequence[str]) -> Iterator[str]:
    """The arguments, with each URL under its safe name before even argparse sees it."""
    for word in argv:
        flag = found[0] if (found := re.match(r"--[\w-]+=|-o", word)) else ""
        value = word.removeprefix(flag)
        yield from filter(None, (flag.rstrip("="), Url(value))) if is_url(value) else [word]


def _path(text: str) -> Path | Url:
    return text if isinstance(text, Url) else Path(text)


def _text(text: str) -> str:
    """Free text, in which a URL may be mentioned."""
    given = text.address if isinstance(text, Url) else text
    return re.sub(r"\S+", lambda word: Url(word[0]) if is_url(word[0]) else word[0], given)


def _score(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a score from 0 to 1, got {text!r}")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="swiftta", description="Test-time adaptation for Hugging Face vision models.")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    hub = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    hub.add_argument("--revision", help="a branch, tag or commit on the Hub")
    hub.add_argument("--subfolder", default="", help="where the bank lies in its repository")

    model = argparse.ArgumentParser(add_help=False, parents=[hub])
    add = model.add_argument
    add("model", metavar="MODEL_OR_BANK", help="a Hub id or a folder")
    add("--base-model", help="take a bank's base model from this Hub id or folder")
    size = model.add_mutually_exclusive_group().add_argument
    size("--size", nargs=2, type=positive, metavar=("H", "W"), help="resize images to this, not to the model's size")
    size("--shortest-edge", type=positive, metavar="PIXELS", help="or to this, and keep their aspect ratio")
    add("--device", help="such as cpu or cuda:1 (default: a CUDA GPU if there is one)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: as saved")
    add("--set", action="append", type=field_value, default=[], metavar="FIELD=VALUE", help="such as cfa=off")

    def command(name: str, does: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        # Abbreviations are off: a later flag could make one ambiguous, and break a script.
        return commands.add_parser(name, help=does, description=does, parents=parents, allow_abbrev=False)

    sub = command("calibrate", "measure clean images, and save a bank with no experts yet", model)
    sub.add_argument("clean", metavar="CLEAN", help="a folder of clean images; no labels are needed")
    sub.add_argument("-o", "--output", type=_path, required=True, help="the bank's folder")
    sub.add_argument("--max-images", type=positive, default=512, help="evenly spaced (default: 512)")
    sub.add_argument("--credit", type=_text, help="where the images came from, for the card")
    sub.add_argument("--reset", action="store_true", help="agree to lose the experts of MODEL_OR_BANK or --output")
    sub.set_defaults(act=_calibrate)

    sub = command("run", "adapt to folders, videos or cameras; write predictions, the bank and a report", model)
    add = sub.add_argument
    about = "a folder of images, a video, one image, a stream's URL, a camera's index or /dev/videoN; a stream each"
    add("inputs", nargs="+", metavar="INPUT", help=about)
    add("-o", "--output", type=_path, default=Path("swiftta-run"), help="a folder (default: %(default)s)")
    earlier = sub.add_mutually_exclusive_group().add_argument
    earlier("--resume", action="store_true", help="go on with the run in --output, or start it if there is none")
    earlier("--overwrite", action="store_true", help="replace an earlier run in --output")
    add("--calibrate", metavar="CLEAN", help="calibrate on this folder first")
    add("--mode", choices=("adapt", "frozen", "disabled"), default="adapt")
    add("--format", choices=("csv", "jsonl"), default="csv", help="of the predictions (default: csv)")
    add("--stream", action="append", type=_text, default=[], help="the name of the CFA context; once for each input")
    add("--top-k", type=positive, default=5, help="classes listed in JSON Lines (default: 5)")
    about = "a detector's boxes are kept if they score more (default: %(default)s)"
    add("--threshold", type=_score, default=THRESHOLD, metavar="SCORE", help=about)
    add("--batch-size", type=positive, help="default: 16 for a classifier, 1 for a segmenter or a detector")
    add("--save-every", type=positive, default=1000, metavar="FRAMES", help="between saves (default: 1000)")
    tls = sub.add_mutually_exclusive_group().add_argument
    tls("--ca-file", type=_path, metavar="PEM", help="trust these CAs for https, rtsps and rtmps, not the system's")
    tls("--no-verify", action="store_true", help="accept any TLS certificate, such as a camera's self-signed one")
    sub.set_defaults(act=run.run)

    sub = command("merge", "pool the experts of banks that share a base model and a calibration")
    add = sub.add_argument
    add("bank", metavar="BANK", help="a Hub id or a folder; its settings and its experts' ids are kept")
    add("others", nargs="+", metavar="OTHER", help="a Hub id or a folder")
    add("-o", "--output", type=_path, required=True, help="the merged bank's folder, which may be one of the banks")
    add("--overwrite", action="store_true", help="replace another bank in --output")
    add("--base-model", help="take the base model from this Hub id or folder")
    add("--set", action="append", type=field_value, default=[], metavar="FIELD=VALUE", help="such as max_experts=64")
    sub.set_defaults(act=_merge)

    sub = command("evaluate", "measure what adaptation gains on your own data; write results and a report", model)
    add = sub.add_argument
    about = (
        "<class>/ or <domain>/<class>/ folders, a CSV of files and labels, images/ with masks/, "
        "a COCO JSON file or a folder that holds one, or a `datasets` set"
    )
    add("data", metavar="DATA", help=about)
    add("-o", "--output", type=_path, default=Path("swiftta-evaluation"), help="a folder (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace an earlier evaluation in --output")
    add("--masks", type=_path, metavar="FOLDER", help="the masks, if DATA is a folder of images alone")
    add("--twins", type=_path, metavar="FOLDER", help="with no labels: score against the answers for these clean twins")
    add("--split", help="of a `datasets` set that has several")
    add("--calibrate", metavar="CLEAN", help="calibrate on this folder first")
    add("--mode", choices=("adapt", "frozen"), default="adapt", help="frozen scores a bank as it is")
    add("--order", choices=ORDERS, default="shuffled", help="runs are of one class (default: %(default)s)")
    add("--seeds", nargs="+", type=seed, default=[0], metavar="SEED", help="a run for each, in an order of its own")
    add("--batch-size", type=positive, help="default: 16 for a classifier, 1 for a segmenter or a detector")
    add("--min-gain", type=points, metavar="POINTS", help="exit with status 4 if the gain is less")
    sub.set_defaults(act=_evaluate)

    sub = command("inspect", "show what would be adapted in a model; or check a bank, with no need of its base", hub)
    add = sub.add_argument
    add("bank", metavar="MODEL_OR_BANK", help="a Hub id or a folder")
    add("--json", action="store_true", help="print a bank's manifest, or every adapted module of a model")
    add(
        "--set",
        action="append",
        type=field_value,
        default=[],
        metavar="FIELD=VALUE",
        help="such as target_modules=norm1",
    )
    sub.set_defaults(act=inspecting.run)

    sub = command("export", "write a bank as a checked ONNX file, or one expert as a transformers folder", hub)
    add = sub.add_argument
    add("model", metavar="BANK", help="a Hub id or a folder")
    add("-o", "--output", type=_path, required=True, help="a folder")
    add("--expert", type=positive, metavar="ID", help="fold this expert into the base model, with no router")
    add("--check", metavar="IMAGES", help=f"also check on the first {export.MOST_CHECKED} frames of a folder or video")
    add("--size", nargs=2, type=positive, metavar=("H", "W"), help="resize images to this, not to the bank's size")
    add("--base-model", help="take the base model from this Hub id or folder")
    add("--set", action="append", type=field_value, default=[], metavar="FIELD=VALUE", help="such as exposure=false")
    add("--overwrite", action="store_true", help="replace files of the same names in --output")
    sub.set_defaults(act=export.run)

    sub = command("push", "upload a bank's own files to the Hub, in one commit", hub)
    add = sub.add_argument
    add("bank", type=_path, metavar="BANK", help="a folder")
    add("repo_id", metavar="REPO_ID", help="such as me/dock-cameras")
    add("--base-model", help="the base's Hub id, if it was loaded from a folder")
    add("--resume-state", action="store_true", help="also upload what learning needs to resume exactly")
    add("--private", action="store_const", const=True)
    add("--token", help="default: HF_TOKEN, or the one from `hf auth login`")
    add("--commit-message", type=_text)
    add("--create-pr", action="store_true")
    sub.set_defaults(act=_push)

    sub = command("demo", "adapt ViT-B to a few photos under changing corruptions; needs the recipes extra")
    sub.add_argument("--images", type=_path, help="a folder of your own clean photos (default: scikit-image's)")
    sub.add_argument("-o", "--output", type=_path, default=Path("outputs/demo"), help="default: %(default)s")
    sub.set_defaults(act=_demo)
    return top


def _calibrate(args: argparse.Namespace) -> int:
    there = args.output / manifest.NAME
    model = models.load(args)
    if not args.reset and (model.experts or (there.exists() and manifest.read(there).experts)):
        raise ValueError(f"{args.model if model.experts else args.output} has experts. Pass --reset to lose them.")
    model.calibrate(args.clean, reset=True, max_images=args.max_images, credit=args.credit)
    model.save_pretrained(args.output, resume_state=False)
    print(f"Saved a calibrated bank in {args.output}")
    return 0


def _merge(args: argparse.Namespace) -> int:
    check_writable(args.output)
    among = any(Path(bank).resolve() == args.output.resolve() for bank in (args.bank, *args.others))
    if (args.output / manifest.NAME).exists() and not (among or args.overwrite):
        raise ValueError(f"{args.output} already holds a bank. List it among the banks, or pass --overwrite.")
    model = SwiTTAWrapper.from_pretrained(args.bank, base_model=args.base_model, **dict(args.set))
    lines = []
    for other in args.others:
        moves = ", ".join(f"{old} is now {new}" for old, new in model.merge(other).items() if old != SOURCE)
        lines.append(f"Experts of {other}: {moves or 'none'}.")
    model.save_pretrained(args.output)
    print(*map(printable, [*lines, f"Experts: {len(model.experts)}. Saved the merged bank in {args.output}"]), sep="\n")
    return 0


def _evaluate(args: argparse.Namespace) -> int:
    data = evaluate.prepare(args)
    return evaluate.run(models.ready(args), data, args)


def _push(args: argparse.Namespace) -> int:
    package = folder.read(args.bank)
    if not args.resume_state:
        package = Package(package.manifest.without_resume_state(), package.files)
    passed_on = ("private", "token", "revision", "commit_message", "create_pr", "subfolder", "base_model")
    commit = remote.push(
        package,
        args.repo_id,
        own_card=card.read(args.bank / card.NAME),
        **{name: vars(args)[name] for name in passed_on},
    )
    print(commit.pr_url or commit.commit_url)
    return 0


def _demo(args: argparse.Namespace) -> int:
    try:
        from . import demo

        demo.run(args.images, args.output)
    except ImportError as error:
        raise ValueError(f"The demo needs the `recipes` extra: {error}") from error
    return 0


def _check_urls(args: argparse.Namespace) -> None:
    """Only a run's inputs may be URLs, and the flags for TLS go with those."""
    for name, given in vars(args).items():
        for url in given if isinstance(given, list) else [given]:
            if isinstance(url, Url) and name == "inputs":
                url.verify = args.ca_file or not args.no_verify
            elif isinstance(url, Url):
                refuse_url(url)


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(list(_entered(sys.argv[1:] if argv is None else argv)))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"swiftta: warning: {message}", file=sys.stderr)
        try:
            _check_urls(args)
            return int(args.act(args))
        except (ValueError, TypeError, OSError) as error:
            print(f"swiftta: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
