"""Layouts -> owners -> exchanges: where each tensor lies, who orthogonalizes it, what moves."""
