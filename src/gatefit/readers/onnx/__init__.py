"""The reader of ONNX and QONNX models."""

from gatefit.readers.onnx.call import Call
from gatefit.readers.onnx.read import read_onnx
from gatefit.readers.onnx.registry import list_supported_operators, register_onnx_operator

__all__ = ["Call", "list_supported_operators", "read_onnx", "register_onnx_operator"]
