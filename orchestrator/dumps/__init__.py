"""Writing, reading, comparing and drawing debug dumps. Nothing here imports torch."""
