"""The bit-exact emulator of a fixed-point graph."""
