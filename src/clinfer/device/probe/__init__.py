"""Try drivers in child processes, where a crash or a hang is only a result."""
