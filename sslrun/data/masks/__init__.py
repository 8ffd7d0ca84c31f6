"""Segmentation masks: their files, their classes, and the images that they belong to."""
