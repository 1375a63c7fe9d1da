"""The `teletensor` command."""
