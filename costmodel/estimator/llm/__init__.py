"""A language model on its devices: what `estimate_llm`, `simulate_llm` and `plan_llm` share."""
