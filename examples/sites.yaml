# Three organisations, each with its own image folder. make_sites.py writes some to try.
data:
  name: custom
  classes: [bag, dress, pullover, sandal, sneaker]
  shape: [1, 28, 28]   # channels, height, width; every image is converted to this
  test: sites/test     # optional: gives the accuracy curve, and never affects the shares
federation:
  clients: 3
  rounds: 12
scoring:
  budget: 10000        # optional: an amount to split by share
