"""Streams, data, baselines, metrics and reports for the recipes. Needs the `recipes` extra; not public API."""
