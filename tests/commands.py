"""What the tests of the command and of the recipes share."""

import csv
import multiprocessing
import os
import sys
from dataclasses import replace
from html.parser import HTMLParser

import av
import torch
from tiny import pictures

from hf_swiftta import SwiTTAWrapper
from hf_swiftta.cli.main import main

ALARM = "It gives one answer, <script>, to everything."


def swiftta(*arguments):
    return main([str(argument) for argument in arguments])


def started(function, *arguments, **variables):
    """A process that calls a function. It is forked from one that has imported torch, which saves seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hf_swiftta.cli.main", "transformers.models.segformer.modeling_segformer"])
    process = context.Process(target=_call, args=(function, arguments, variables), daemon=True)
    process.start()
    return process


def _call(function, arguments, variables):
    os.environ.update(variables)
    torch.set_num_threads(1)
    sys.exit(function(*arguments))


def status(process):
    process.join(300)
    return process.exitcode


def rows(folder):
    with open(folder / "predictions.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def write_video(path, pixels, **options):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=pixels.shape[3], height=pixels.shape[2], **options)
        for image in pictures(pixels):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def without_locks(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)


def raise_alarms(monkeypatch):
    """Every expert says that it was withdrawn."""
    experts = SwiTTAWrapper.experts.fget

    def alarmed(model):
        return tuple(replace(expert, withdrawn=True, alarm=ALARM) for expert in experts(model))

    monkeypatch.setattr(SwiTTAWrapper, "experts", property(alarmed))
