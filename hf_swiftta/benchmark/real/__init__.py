"""Real shift: styles under a head of one's own, low light, clips and fixed cameras. `recipes/real.py` runs it."""
