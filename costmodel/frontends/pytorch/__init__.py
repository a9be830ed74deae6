"""A PyTorch module as a networkx graph."""
