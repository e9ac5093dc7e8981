"""From the model's outputs to a decision, on the device. Only the decision crosses to the host."""
