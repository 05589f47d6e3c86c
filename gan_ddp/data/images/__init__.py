"""All that is particular to image files: decoding, colour, bit depth, framing and degradation."""
