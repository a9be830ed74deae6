"""Device specs, the catalog, clusters and prices."""
