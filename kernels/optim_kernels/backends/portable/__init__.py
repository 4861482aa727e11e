"""The back end in plain torch, which the other back ends subclass."""
