"""Finds the bands of a data set, and the range, mean and deviation of each."""
