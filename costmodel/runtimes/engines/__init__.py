"""The engines that serve language models. They are one runtime with a table of settings."""
