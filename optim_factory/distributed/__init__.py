"""Several ranks: where each parameter lies, and how a matrix rule's work is shared out.

`wrapping` reads the model's wrappers, and `layouts` finds each rank's part of each parameter.
`blocks` cuts parameters into matrices, `owners` gives each to a rank, and `exchange` moves them.
"""
