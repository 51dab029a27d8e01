"""How an image is described, and which expert serves it."""
