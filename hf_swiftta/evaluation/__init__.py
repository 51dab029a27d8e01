"""Labelled data, orders, scores, intervals and the report: shared by `swiftta evaluate` and the benchmark."""
