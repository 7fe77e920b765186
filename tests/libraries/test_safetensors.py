"""The safetensors package's functions for PyTorch."""

from pathlib import Path

from tests.libraries.harness import compare, randn, same_weights

DTYPES = "bool uint8 int8 int16 int32 int64 bfloat16 float16 float32 float64"


def files(path):
    import torch
    from safetensors import safe_open
    from safetensors.torch import load, load_file, save, save_file

    tensors = {name: (5 * randn(4, 3)).abs().to(getattr(torch, name)) for name in DTYPES.split()}
    image = torch.nn.functional.conv2d(randn(2, 8, 9, 9).round(), randn(8, 8, 1, 1).round())
    tensors |= {
        "scalar": torch.tensor(3),
        "empty": torch.ones(0, 2),
        "turned": randn(2, 3).T.contiguous(),
        "image": image,
    }
    save_file(tensors, path, {"format": "pt"})
    content, loaded = Path(path).read_bytes(), load_file(path)
    with safe_open(path, "pt") as file:
        parts = [file.get_tensor("bfloat16"), file.get_slice("float32")[1:3, :2], file.get_slice("int64")[2]]
    loaded["float32"].zero_()
    again = load_file(path, backend="pread")
    save_file({"other": loaded["int64"]}, path)
    return content, loaded, again, parts, load(save(tensors))


def test_files_have_the_same_bytes_and_values(tmp_path):
    compare(files, str(tmp_path / "x.safetensors"), needs="safetensors", tolerance=0)


def tied_model(path):
    from safetensors.torch import load_file, load_model, save_model
    from torch import nn

    first, second = (nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)) for _ in range(2))
    for model in (first, second):
        model[1].weight = model[0].weight
    save_model(same_weights(first), path)
    missing, unexpected = load_model(second, path)
    return sorted(load_file(path)), list(missing), unexpected, second.state_dict()


def test_tied_weights_are_saved_once(tmp_path):
    compare(tied_model, str(tmp_path / "x.safetensors"), needs="safetensors", tolerance=0)
