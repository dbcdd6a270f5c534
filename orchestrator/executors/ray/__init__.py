"""Ranks on a Ray cluster. Ray places a supervising actor for each, and the rank is that actor's child."""
