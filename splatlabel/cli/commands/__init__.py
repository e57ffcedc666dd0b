"""One module per command. Each defines `add_options(parser)` and `run(arguments)`; its docstring is the help text.

`--help` imports them all, so each defers its slow imports to `run`.
"""
