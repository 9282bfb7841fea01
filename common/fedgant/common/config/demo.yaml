# What runs when no config is given: four clients with very unequal parts of a Fashion-MNIST sample.
data:
  name: demo
  partition: classes
