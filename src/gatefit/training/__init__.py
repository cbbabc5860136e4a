"""Quantization-aware training, with the same arithmetic as the firmware."""
