"""The methods of convolution, and the choice among them."""
