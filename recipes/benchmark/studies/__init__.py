"""Measurements of the wrapper itself: its defaults, its speed and its endurance."""
