"""Devices that the client makes out of others, and collectives on them."""
