"""Vocoders: nets from mel spectrograms to waveforms."""
