"""One file for each way to run a model. Each has a class `Runner`, opened in that side's own process."""
