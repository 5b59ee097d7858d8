"""Make inputs, check results, and time rivals in turns."""
