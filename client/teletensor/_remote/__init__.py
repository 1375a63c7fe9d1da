"""Contexts: the client's side of its workers."""
