from optim_factory.cli.app import app

app(prog_name="optim-factory")
