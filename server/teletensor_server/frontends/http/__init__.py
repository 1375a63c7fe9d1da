"""Metrics, health and a status page."""
