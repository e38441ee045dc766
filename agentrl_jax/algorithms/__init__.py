"""Each method as a short recipe over the kernels."""
