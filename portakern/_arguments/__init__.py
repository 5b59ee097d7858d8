"""Check a public call's arguments, and lower them to the fields of a record."""
