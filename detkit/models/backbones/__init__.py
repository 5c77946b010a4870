"""Backbones: timm's models, plain ViTs and custom networks, behind one interface."""
