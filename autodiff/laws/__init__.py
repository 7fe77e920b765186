"""The mathematics of each family of distributions, written once for `distributions` and for `scipy.stats`.

Those two name the parameters, check them, and decide what happens outside the support. Nothing here does.
"""
