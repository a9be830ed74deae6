"""Adjusting a spec to comparisons of its estimates with measurements."""
