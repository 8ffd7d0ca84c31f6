"""Optimizers over plain tensors, which may be any engine's shards."""
