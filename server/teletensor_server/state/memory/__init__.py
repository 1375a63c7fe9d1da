"""Values and the memory that they take: slots, buffers, quotas and metering."""
