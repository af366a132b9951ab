"""From a metric's name and arguments to a measure of prepared points."""
