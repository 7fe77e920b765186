"""What answers for torchvision where it is not installed."""

import subprocess
import sys

import pytest

PROGRAM = """
import importlib.machinery, importlib.util, sys
import pytest, torch

class Hiding(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name == "torchvision" else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Hiding
assert importlib.util.find_spec("torchvision") is None

import torchvision
import torchvision.transforms.functional as F
from torchvision import datasets, models, transforms
from torchvision.models.resnet import BasicBlock, ResNet
from torchvision.transforms import v2
from torchvision.utils import make_grid

picture, _ = datasets.FakeData(4, (1, 9, 9))[0]
assert (picture.mode, F.get_image_size(picture)) == ("L", [9, 9])
recipe = v2.Compose([v2.RandomRotation(9), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
images, _ = next(iter(torch.utils.data.DataLoader(datasets.FakeData(4, (3, 32, 32), transform=recipe), 4)))
assert make_grid(images).shape == (3, 36, 138) and 0.9 < images.max() <= 1
assert F.resize(torch.arange(7.0)[None, None], [1, 3], transforms.InterpolationMode.NEAREST).tolist() == [[[0, 2, 4]]]
assert torchvision.ops.nms(torch.tensor([[0.0, 0, 1, 1]] * 2), torch.tensor([1.0, 2]), 0.5).tolist() == [1]
assert len(list(ResNet(BasicBlock, [1, 1, 1, 1]).children())) == 10

trained = models.squeezenet1_1()
def fetch(url, **options):
    assert url == "https://download.pytorch.org/models/squeezenet1_1-b8a52dc0.pth"
    return trained.state_dict()
torch.hub.load_state_dict_from_url = fetch
for options in {"weights": models.SqueezeNet1_1_Weights.DEFAULT}, {"weights": "IMAGENET1K_V1"}, {"pretrained": True}:
    assert torch.equal(models.squeezenet1_1(**options).classifier[1].weight, trained.classifier[1].weight)

for line in "import torchvision.tv_tensors", "from torchvision.datasets import CocoDetection", "models.vit_b_16":
    with pytest.raises((ImportError, AttributeError), match="pip install --no-deps torchvision"):
        exec(line)
"""


def test_a_program_runs_on_our_own_data_sets_transforms_and_models():
    pytest.importorskip("PIL")
    done = subprocess.run([sys.executable, "-m", "autodiff", "-c", PROGRAM], capture_output=True, text=True)
    assert not done.returncode, done.stderr
