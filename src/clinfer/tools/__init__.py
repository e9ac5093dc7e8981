"""What the engine's commands do: run, inspect, verify, tune and bundle a model."""
