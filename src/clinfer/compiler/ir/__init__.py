"""The few primitives, their index and value expressions, and symbolic sizes."""
