"""Files, folders and lists become checked records."""
