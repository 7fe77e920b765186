"""Integrals and differential equations. SciPy gives the values, and `implicit` the derivatives."""

import scipy.integrate

from autodiff.scipy.calls import rest_of
from autodiff.scipy.integrate.equations import odeint, solve_ivp
from autodiff.scipy.integrate.quadrature import quad

__all__ = ["odeint", "quad", "solve_ivp"]
__getattr__ = rest_of(scipy.integrate)
