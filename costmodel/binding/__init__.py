"""From a checked graph and sizes to a Program."""
