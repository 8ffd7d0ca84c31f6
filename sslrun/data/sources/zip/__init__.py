"""Reads images at random from zip archives, without unpacking them."""
