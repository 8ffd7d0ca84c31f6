"""Finds the validation images that are also training images, and says what is done about them."""
