"""Adapts a backbone that is already good: what trains, how fast, and what holds it near its start."""
