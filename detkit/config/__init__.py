"""Composes presets, users' YAML files and overrides into checked settings."""
