"""Several runs from a grid of settings, on as few loads and compilations as they allow."""
