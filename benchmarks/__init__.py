"""`make bench`: jaxops against its peers, and how its costs scale."""
