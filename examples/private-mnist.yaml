# All of MNIST at five sites, each of which is differentially private at epsilon 3.
model: group-norm-cnn
data:
  name: mnist
  mean: 0.1307
  std: 0.3081
federation:
  clients: 5
  rounds: 20
training:
  epochs: 1
  batch_size: 512   # the noise is the same for any batch, so a large one drowns it
  lr: 2
  momentum: 0
  lr_schedule: linear
privacy:
  epsilon: 3
scoring:
  evidence: none    # no shares, so the rounds have all of the budget
