"""The bank, and the kinds of expert in it."""
