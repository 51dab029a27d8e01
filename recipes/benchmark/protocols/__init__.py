"""Which methods see which streams, and how finished work is kept."""
