"""Serving language models: an engine's scheduler under a workload, and the cheapest deployment."""
