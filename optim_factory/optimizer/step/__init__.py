"""Updates the weights. `updater` checks a step, then gives each parameter group to one of three
paths: `elementwise`, `lamb` or `matrix`.
"""
