"""One module a command. Each defines `command`, and imports the engine only when it is called."""
