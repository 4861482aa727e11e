"""Compares an accelerator's back end with the portable one before it is used."""
