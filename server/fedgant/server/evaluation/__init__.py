"""How good the model is: pooling the clients' sums, and the figures of the final model."""
