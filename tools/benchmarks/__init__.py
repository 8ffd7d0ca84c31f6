"""Benchmarks. Run them with nothing else on the machine; docs/performance.md has the commands."""
