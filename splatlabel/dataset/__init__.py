"""Reading published labels without a server. This package imports only `splatlabel.common`."""
