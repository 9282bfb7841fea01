"""The fault harness: real processes, killed or cut off. Each part stops by itself."""
