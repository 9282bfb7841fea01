# All of MNIST, split evenly among ten clients.
data:
  name: mnist
federation:
  clients: 10
  rounds: 20
