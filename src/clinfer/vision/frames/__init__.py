"""A picture in host memory: its planes, its colours, and image files."""
