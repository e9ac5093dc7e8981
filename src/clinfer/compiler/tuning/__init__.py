"""Try candidates, check them, and remember the winner."""

# A group's description, then its amount of work as text, then the choice.
Results = dict[str, dict[str, str]]
