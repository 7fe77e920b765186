"""The building blocks of well-known networks, with torchvision's names and keys where it has them."""
