"""From any recurrent cell's jaxpr to one kernel for a whole sequence, and one for its gradient."""
