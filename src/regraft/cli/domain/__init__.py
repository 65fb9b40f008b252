"""One module for each `regraft domain` command."""
