"""Ways in besides an ONNX file. Each turns its framework's model into ONNX."""
