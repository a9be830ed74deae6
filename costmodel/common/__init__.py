"""What every package may use: errors, caveats, limits, files, tables and the cache."""
