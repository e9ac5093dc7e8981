"""From a frame to the model's input: upload, resize, filter and normalise."""
