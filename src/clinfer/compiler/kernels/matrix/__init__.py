"""One generator for the matrix units of AMD and Intel, driven by a table."""
