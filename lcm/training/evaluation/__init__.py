"""How good a bundle is on what it never saw, beside simpler predictors."""
