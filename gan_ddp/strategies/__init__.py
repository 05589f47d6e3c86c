"""How an update happens: where gradients go and where the optimizer lives."""
