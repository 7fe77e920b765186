"""Image classifiers. A name that ends in `_mini` is its family's small form, for 28 to 32 pixels and 10 classes."""

from .alexnet import *
from .condensenet import *
from .darknet import *
from .densenet import *
from .efficientnet import *
from .googlenet import *
from .highway import *
from .hmax import *
from .inception import *
from .lenet import *
from .mixed import *
from .mnasnet import *
from .mobilenet import *
from .msranet import *
from .nasnet import *
from .neocognitron import *
from .nin import *
from .regnet import *
from .resnet import *
from .senet import *
from .shufflenet import *
from .squeezenet import *
from .vgg import *
from .xception import *
