"""What a cell of a table holds: a class, a number, or a list of numbers or tags."""
