"""Planning a training run: the ways to lay a step out over a cluster."""
