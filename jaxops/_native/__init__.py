"""CPU kernels that are written as LLVM IR and compiled at run time."""
