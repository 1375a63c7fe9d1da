"""Bounds on what one client can ask of a worker."""

# Unfinished ops per executor: enough to fill a 100 ms link, and a few megabytes to hold.
CREDIT = 16_384

MIN_SECRET_BYTES = 16
