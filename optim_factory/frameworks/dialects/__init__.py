"""One file for each framework, with a table of its settings and their translation into ours.

To add a framework, derive a table from `base.Dialect` and list it in `detection.DIALECTS`.
"""
