"""One rank's share of a program, with the collectives that join the ranks."""
