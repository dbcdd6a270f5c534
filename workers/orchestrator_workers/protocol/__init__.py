"""What the controller and the ranks share: names, messages, errors and how values travel."""
