"""Restates a network as one of transformers' classes: its config, and its tensors under the names on the hub.

transformers ships no converter into its classes, and timm's lead only into timm. The names are those of the published
files, which every version of transformers reads, whatever it calls its modules.
"""
