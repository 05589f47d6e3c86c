"""From a configuration to objects, and the loop that drives them."""
