"""Gives every allowed op bad inputs, and reports those that take the worker down."""
