"""Class labels from the files that lie beside images."""
