"""The C++ kernels for the CPU, and their ctypes bindings."""
