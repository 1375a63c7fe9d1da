"""The Teletensor worker. It has no public Python API: run `teletensor serve`."""
