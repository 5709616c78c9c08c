"""From a planned program to a flat run of calls."""
