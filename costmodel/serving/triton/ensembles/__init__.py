"""Ensembles: several models of a repository behind one request."""
