"""The teletensor.v1 protocol."""
