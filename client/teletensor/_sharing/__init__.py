"""What several clients share on the same workers."""
