"""Bind sizes and replay a plan on the device."""
