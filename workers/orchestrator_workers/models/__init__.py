"""Getting a model onto a rank."""
