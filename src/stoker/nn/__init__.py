"""Model parts that tasks share."""
