"""The layers, a family to a file. `nn` exports them all."""
