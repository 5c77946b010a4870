"""Benchmarks: detkit and a peer take turns in one run, after their answers have been compared."""
