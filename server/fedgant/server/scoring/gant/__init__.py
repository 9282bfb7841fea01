"""GANT, the GAN that generates the test set under the joint model's guidance."""
