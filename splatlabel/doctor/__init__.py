"""`splatlabel doctor`: diagnostic checks of this machine, with a remedy for each failure."""
