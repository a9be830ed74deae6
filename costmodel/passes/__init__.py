"""Rewrites of a Program that belong to no one runtime: precision, spellings, gradients and sharding."""
