"""What each task keeps of the runner's batches, and the figures that follow from it."""
