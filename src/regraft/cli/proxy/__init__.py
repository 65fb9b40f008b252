"""One module for each `regraft proxy` command."""
