"""The "meta" device, whose arrays have a shape, strides and a dtype, but no memory. Work on them finds only shapes."""
