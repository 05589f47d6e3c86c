"""Sound files, and the mel spectrograms that are made of them."""
