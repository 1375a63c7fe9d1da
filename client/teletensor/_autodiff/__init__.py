"""Gradients, and what uses them."""
