"""A folder that `as_torch` puts on PYTHONPATH, so it must hold nothing but `sitecustomize`."""
