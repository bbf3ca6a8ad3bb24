"""One HTML page on a run, or on several, made from their folders alone."""
