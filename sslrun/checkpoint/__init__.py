"""State on disk, in one format for all engines."""
