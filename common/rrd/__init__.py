"""Reading and writing Rerun files. GPU stages import nothing from here."""
