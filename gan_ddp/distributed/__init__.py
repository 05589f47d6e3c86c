"""Process groups, collectives and synchronised batch norm."""
