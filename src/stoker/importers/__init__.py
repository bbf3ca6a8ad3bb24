"""Turns other trainers' configs into specs. Files are parsed, and never run."""
