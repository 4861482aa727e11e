"""Newton-Schulz orthogonalization."""
