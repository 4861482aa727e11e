"""Helpers for the trainers that cannot always take the two plain calls. Import each by name."""
