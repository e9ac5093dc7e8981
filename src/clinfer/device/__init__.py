"""Find drivers, describe a device, build and cache programs, allocate and launch."""
