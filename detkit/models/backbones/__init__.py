"""Backbones: timm's networks, plain ViTs and users' own, behind one interface."""
