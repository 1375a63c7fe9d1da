"""The protocols that a worker speaks."""
