"""Results as the text that `print` and the command line show."""
