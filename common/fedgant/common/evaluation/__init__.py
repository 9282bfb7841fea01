"""How good a model is: sums that merge across sites, and the figures that follow from them."""
