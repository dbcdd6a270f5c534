"""The capture engine: one rank's part in a transaction, and the graphs that come of it."""
