"""The one optimizer class, and the four parts that it owns."""
