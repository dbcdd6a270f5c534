"""Ready-made clients of the capture engine."""
