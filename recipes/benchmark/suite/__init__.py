"""The quick suite: many small shifted streams, under three class mixes, through two small models."""
