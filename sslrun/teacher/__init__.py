"""Gives a method the outputs of a frozen teacher, computed in each step or read from a cache."""
