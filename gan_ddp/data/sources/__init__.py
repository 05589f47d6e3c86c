"""What `data.source` may name. Each gives numbered raw items, with their names, labels and splits."""
