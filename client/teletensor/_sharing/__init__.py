"""What several clients share on the same workers: published nests, queues, barriers and keys."""
