"""Export of a graph as QONNX."""
