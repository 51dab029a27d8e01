"""Images with their truth, and the orders in which they are shown."""

IGNORED = 255  # in a mask: a pixel with no class
