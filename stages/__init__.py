"""The nine stages. Each package declares itself in `__init__` and does its work in `stage`."""
