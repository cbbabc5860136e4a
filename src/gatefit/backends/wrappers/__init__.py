"""Top-level modules that instantiate a design: an AXI4-Stream wrapper, multiple copies, and a self-test."""
