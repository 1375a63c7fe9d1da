"""A context: which workers it has, and what it asks of them as a whole."""
