"""Checks every kernel variant on a device against numpy."""
