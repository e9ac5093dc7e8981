"""From a model and its input sizes to a plan. A warm start imports none of this."""
