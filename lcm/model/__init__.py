"""The learned model, as far as answering needs it: features, the network, intervals and the bundle."""
