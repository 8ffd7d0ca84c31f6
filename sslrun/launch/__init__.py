"""Starts ranks or joins them, on one machine or under Slurm."""
