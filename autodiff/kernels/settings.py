"""The settings that back ends read. Users reach them in `autodiff.backends`, which says what they mean."""

from types import SimpleNamespace

cuda = SimpleNamespace(matmul=SimpleNamespace(allow_tf32=False))
cudnn = SimpleNamespace(allow_tf32=True, deterministic=True, enabled=True, benchmark=False)
