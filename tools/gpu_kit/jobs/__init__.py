"""The jobs of the GPU check. Each is a function that raises if detkit fails it."""
