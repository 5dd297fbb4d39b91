"""PyTorch and JAX. Neither is imported before the caller has done so."""
