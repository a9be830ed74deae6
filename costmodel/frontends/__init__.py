"""Sources of graphs, and the checked form that they are all read into."""
