"""The worker's own ops, for arrays, files, models and sharing, and the table that finds them."""
