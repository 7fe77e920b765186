"""Compiling kernels, planning their launches, and running them on the thread pool."""
