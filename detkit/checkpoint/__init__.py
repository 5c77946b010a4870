"""Checkpoints: detkit's own format, which describes its model, and other frameworks' files."""
