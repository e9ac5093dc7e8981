"""Whether to use clinfer: doctor, profile, scan, bench and advice."""
