"""One file for each rule: its keys, its state and its formula. Importing one registers it."""
