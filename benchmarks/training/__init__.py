"""The training benchmark: one network, trained on three kinds of target and scored against true depth."""
