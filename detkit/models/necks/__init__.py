"""Necks, which turn the backbone's feature maps into the levels that the heads read."""
