"""Registration of a store's layers in a Rerun catalog. The files are authoritative; a catalog only indexes them."""
