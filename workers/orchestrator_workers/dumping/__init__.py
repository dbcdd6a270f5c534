"""A rank's side of its debug dump. None of it runs while dumps are off."""
