"""Find a model, in a file, on the hub or in a bundle, and give it as ONNX."""
