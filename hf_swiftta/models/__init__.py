"""What a model offers: found by tracing a pass, and declared only where it cannot be."""
