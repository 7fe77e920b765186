"""`scipy.special`, with derivatives. A name that has none here is SciPy's own, and refuses a tracked tensor."""

import scipy.special

from autodiff.scipy.calls import in_place_of, rest_of, taking_lists
from autodiff.special.scipy_forms import FORMS

__all__ = sorted(FORMS.keys() & vars(scipy.special))
globals().update({name: in_place_of(scipy.special, name)(taking_lists(FORMS[name])) for name in __all__})
__getattr__ = rest_of(scipy.special)
