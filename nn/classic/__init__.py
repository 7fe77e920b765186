"""The networks from before back-propagation took over: perceptrons, and Hopfield's and Boltzmann's networks."""
