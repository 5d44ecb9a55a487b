"""The methods that add ops to a graph. Each says which inputs and arguments its op gets."""
