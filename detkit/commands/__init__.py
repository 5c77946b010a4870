"""One module for each job that the commands and the Python API share."""
