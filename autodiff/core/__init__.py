"""The engine. Each file imports only those before it: tape, modes, handlers, storage, tensor, gradients, backward,
levels, dispatch, op.
"""
