"""The model zoo: published weights by name, and their download."""
