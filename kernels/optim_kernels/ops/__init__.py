"""The updates that a back end performs, and the operands that it is given."""
