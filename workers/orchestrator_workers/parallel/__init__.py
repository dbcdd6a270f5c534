"""Tensor parallelism: the links between ranks, the collectives on them, and the sharding of a model."""
