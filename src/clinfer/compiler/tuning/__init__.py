"""Try candidates, check them, and remember the winner."""
