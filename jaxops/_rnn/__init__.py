"""The recurrent ops, one module for each kind of cell. `jaxops.rnn` is their public face."""
