"""Which samples each rank sees, in which order, and where it has got to."""
