"""The accuracy of the labels, compared with that of their inputs and of the gauss-surf baseline."""
