"""What a worker holds for its clients."""
