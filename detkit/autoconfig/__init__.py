"""The `auto` rules, which choose settings from the data and the model."""
