"""Images and tables, each read in one place."""
