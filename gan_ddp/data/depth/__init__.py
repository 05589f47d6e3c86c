"""Images whose samples are not plain 8-bit colours, as microscopes, scanners and satellites store them."""
