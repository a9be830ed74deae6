"""Each operator's shape rule and work rule, a file a family."""
