"""What to change: candidates from the options and from the graph, each priced by estimating it."""
