"""Label formats: where a data set's files are, their readers and their writers."""
