"""The measurements, one table each."""
