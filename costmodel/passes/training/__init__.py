"""The passes that make a forward program into one optimiser step. `step.py` has them in order."""
