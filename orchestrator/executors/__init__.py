"""How a rank is started, reached and stopped, and nothing else."""
