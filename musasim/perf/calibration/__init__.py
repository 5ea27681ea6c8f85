"""Models against measurements: fitting a profile, its error, and a verdict on each figure."""
