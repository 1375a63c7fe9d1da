"""Values that move between workers."""
