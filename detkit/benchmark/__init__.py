"""Benchmarks that time detkit and a baseline alternately, and compare their results."""
