"""Utilities that every layer uses: files, the console, devices and process groups."""
