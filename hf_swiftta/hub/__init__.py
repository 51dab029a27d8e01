"""Banks on disk and on the Hub."""
