"""Images, audio and tables, each read in one place."""
