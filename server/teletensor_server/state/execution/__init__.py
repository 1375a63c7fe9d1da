"""Executors, which run queued ops in order, and the planner that decides how each one runs."""
