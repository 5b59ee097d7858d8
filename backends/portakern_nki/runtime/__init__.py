"""Find NKI and its devices."""
