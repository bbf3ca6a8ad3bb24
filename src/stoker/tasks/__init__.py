"""The Task protocol, and one package per task."""
