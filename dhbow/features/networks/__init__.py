"""Extractors that apply a neural network, or any function, to single frames."""
