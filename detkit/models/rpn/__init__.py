"""The region proposal network, with its anchors and its head."""
