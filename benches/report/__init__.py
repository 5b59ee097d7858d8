"""Tables and charts from a results file."""
