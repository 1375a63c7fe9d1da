"""The ways to get a context: on running workers, or on new ones here, under Ray or under Slurm."""
