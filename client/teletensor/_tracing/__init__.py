"""Traced functions and graphs."""

from teletensor._tracing import atomic as atomic  # It installs itself.
