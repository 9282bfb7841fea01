"""Secure aggregation's arithmetic and cryptography. docs/secure-aggregation.md has the protocol."""
