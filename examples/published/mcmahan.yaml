# MNIST among 100 clients, as in Table 2 of McMahan et al. (2017). From the repository's root:
#   fedgant run examples/published/mcmahan.yaml
# For their row with one epoch, add --set training.epochs=1 --set federation.rounds=50.
model: examples.published.models:mcmahan_cnn
data:
  name: mnist
federation:
  clients: 100
  per_round: 10
  rounds: 25
training:
  epochs: 5
  batch_size: 10
  lr: 0.2
  momentum: 0
scoring:
  evidence: none
