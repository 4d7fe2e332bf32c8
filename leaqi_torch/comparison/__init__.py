"""Run several methods on the same features, and report how they compare."""
