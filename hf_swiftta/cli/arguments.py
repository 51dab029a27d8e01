"""Types for command-line flags."""

from __future__ import annotations

import argparse
import json
from typing import Any


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text!r}")
    return int(text)


def share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a share from 0 to below 1, got {text!r}")
    return float(text)


def field_value(text: str) -> tuple[str, Any]:
    """`name=value`, where the value is a number, true, false, a word or a JSON list."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, json.loads(value.lower())
    except ValueError:
        return name, value
