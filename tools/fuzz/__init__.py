"""Fuzzes the parsers that sslrun has of its own."""
