"""Annotation formats: data set layouts, readers and writers."""
