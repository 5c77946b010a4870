"""Images: finding, decoding and resizing. Sizes are (height, width), except in calls to Pillow."""
