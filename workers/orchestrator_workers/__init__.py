"""What runs inside a rank. Importing this package loads nothing, so a rank can set its environment before torch."""
