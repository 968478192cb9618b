"""What runs, measures and reports the suites."""
