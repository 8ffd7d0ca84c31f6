"""Backbones, and the layers that methods build their heads from."""
