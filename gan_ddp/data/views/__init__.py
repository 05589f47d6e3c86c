"""Training sets over the store or a user's items: whole, cropped and paired, each with its held-out part."""
