"""Values on workers: their handles and devices, and copying and fetching them."""
