"""Presets, users' YAML files and overrides, composed into settings; and the `auto` values."""
