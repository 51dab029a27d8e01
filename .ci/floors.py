"""Prints pip constraints that hold each dependency in pyproject.toml, and each of the recipes', at its floor."""

import re
import tomllib
from pathlib import Path

# Not our dependencies. pyarrow 26 needs NumPy 2 and does not declare it. The others spare pip a long search.
BESIDE = ("pyarrow<26", "fastapi<0.101", "opencv-python<4.12", "opencv-python-headless<4.12", "pandas<3", "scipy<1.16")

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
floors = {}
for requirement in (*project["dependencies"], *project["optional-dependencies"]["recipes"]):
    if not (found := re.match(r"([\w.-]+)>=([\w.]+)", requirement)):
        raise SystemExit(f"pyproject.toml gives no floor for {requirement!r}. Write it as name>=version.")
    floors[found[1]] = found[2]  # where the recipes name one again, they need a later one
print(*(f"{name}=={floor}" for name, floor in floors.items()), *BESIDE, sep="\n")
