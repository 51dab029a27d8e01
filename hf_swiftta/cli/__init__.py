"""The `swiftta` command."""
