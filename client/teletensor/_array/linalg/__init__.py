"""Matrix products, factorisations and norms."""
