"""The `optim-factory` command. `app` declares it, and each other module does one command's work."""
