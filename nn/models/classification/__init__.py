"""Image classifiers. A name that ends in `_mini` is its family's small form, for 28 to 32 pixels and 10 classes."""

from . import googlenet, inception  # these only register plans
from .alexnet import *
from .darknet import *
from .densenet import *
from .early.hmax import *
from .early.lenet import *
from .early.neocognitron import *
from .highway import *
from .inception_plans import *
from .mobile.condensenet import *
from .mobile.efficientnet import *
from .mobile.mnasnet import *
from .mobile.mobilenet import *
from .mobile.shufflenet import *
from .mobile.squeezenet import *
from .nasnet import *
from .nin import *
from .regnet import *
from .resnet import *
from .senet import *
from .vgg import *
from .xception import *
