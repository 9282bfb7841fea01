# A pretrained backbone, of which only the head is trained and sent. From the repository's root:
#   fedgant run examples/pretrained.yaml --data sites/north --data sites/south --data sites/east
model: examples.timm_model:build
data:
  classes: [bag, dress, pullover, sandal, sneaker]
  shape: [3, 224, 224]   # slow without a GPU; try --set "data.shape=[3, 64, 64]"
  mean: imagenet
  std: imagenet
  augment: [flip]
  test: sites/test
federation:
  clients: 3
  rounds: 10
  patience: 3
training:
  freeze: backbone
  optimizer: adamw
  lr: 0.01
  weight_decay: 0.01
  lr_schedule: cosine
audition:
  epochs: 10
scoring:
  budget: 10000
