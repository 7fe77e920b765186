"""The engine, in reading order: tape, tensor, storage, primitive, elementwise, backward, gradients."""
