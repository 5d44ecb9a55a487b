"""The same maths as the public ops, laid out for speed by backend and shape."""
