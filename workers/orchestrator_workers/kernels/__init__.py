"""The fused operators: `reference` defines them, `cpu` and `cuda` make them fast, `ops` shows them to torch."""
