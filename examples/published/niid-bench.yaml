# Fashion-MNIST with skewed labels, as in NIID-Bench (Li et al., 2022). From the repository's root:
#   fedgant run examples/published/niid-bench.yaml
# For FedProx, add --set training.fedprox_mu=0.01. For SCAFFOLD, add --set training.scaffold=true.
model: examples.published.models:niid_bench_cnn
data:
  name: fashion-mnist
  partition: {name: capped-dirichlet, alpha: 0.5}
federation:
  clients: 10
  rounds: 50
training:
  epochs: 10
  batch_size: 64
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.00001
scoring:
  evidence: none
