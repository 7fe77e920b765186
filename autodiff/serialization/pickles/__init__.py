"""PyTorch's files, which are pickles with the bytes of their tensors beside them.

`unpickler` reads a pickle without running code from it, and `tensors` teaches it PyTorch's tensors. `reading` finds the
pickle and the bytes in each of PyTorch's three formats, and `writing` makes such files. `names` translates between
PyTorch's classes and ours, and `layers` between their attributes.
"""
