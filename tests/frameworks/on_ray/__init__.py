"""Ray, under a name that does not hide it."""
