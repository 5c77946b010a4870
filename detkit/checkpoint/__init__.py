"""Checkpoints: detkit's self-describing format, and the import of other frameworks' files."""
