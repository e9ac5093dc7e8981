"""Finds out, in a child process, which of a GPU's fast paths are right and fast, and which tiles suit it."""
