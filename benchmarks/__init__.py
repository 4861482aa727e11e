"""Named shape sets and suites. The measuring is done by `optim_factory.cli.bench`."""
