"""What the evaluate command is made of."""
