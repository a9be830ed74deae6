"""Jobs over several identical devices: one rank is priced, and the ranks are put together."""
