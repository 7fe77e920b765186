"""Explicit vectors and pointers, emitted as LLVM instructions."""
