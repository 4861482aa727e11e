from optim_factory.loading import load_on_top as load_on_top
