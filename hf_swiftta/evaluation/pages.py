"""Self-contained HTML pages, in which every value stays text."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2


def render(template: Path, **values: Any) -> bytes:
    """A template may extend `page.html.jinja`, which has the head and the style."""
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return pages.get_template(template.name).render(**values).encode("utf-8", "backslashreplace")
