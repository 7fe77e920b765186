"""`python -m autodiff train.py` runs a PyTorch program on this library."""

from autodiff.compat.alias.runner import main

if __name__ == "__main__":
    main()
