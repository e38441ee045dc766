"""A WebShop-compatible shop (Yao et al., NeurIPS 2022), in process, over the official data files."""
