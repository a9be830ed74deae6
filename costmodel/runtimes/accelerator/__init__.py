"""An ahead-of-time compiler for an accelerator."""
