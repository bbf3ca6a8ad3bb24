"""Turns a run into files for other runtimes."""
