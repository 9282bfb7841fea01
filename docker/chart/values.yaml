# docs/kubernetes.md walks through a run. One release is one coordinator, or one client.

# Required: coordinator or client.
role: ""
# Required: the image that you built from docker/Dockerfile, as REGISTRY/NAME:TAG.
image: ""
imagePullPolicy: IfNotPresent
# The names of Secrets.
imagePullSecrets: []

# Stops fedgant, and leaves a pod that only holds the volume, for `kubectl exec` and `kubectl cp`.
paused: false

coordinator:
  # Required: the config's text, as in --set-file coordinator.config=labs.yaml
  config: ""
  # The run folder is /volume/RUN. Another name starts another run on the same volume.
  run: first
  # A kubernetes.io/tls Secret with your own certificate. Without one, the run makes its own.
  tlsSecret: ""
  # How long it may load its data before it is restarted.
  startupMinutes: 120
  service:
    # ClusterIP, NodePort or LoadBalancer
    type: ClusterIP
    port: 50051
    nodePort: null
    loadBalancerSourceRanges: []
    annotations: {}
  metrics:
    # Serves /metrics without a password, through a Service that is never published.
    enabled: false
    # For the Prometheus Operator, with the labels by which your Prometheus selects one.
    serviceMonitor: false
    serviceMonitorLabels: {}

client:
  # Required: a Secret that has the invite under the key `invite`.
  inviteSecret: ""
  # How often a client that has failed or was deleted is started again.
  retries: 500

  # Each of the rest is the flag of `fedgant join` with that name. Paths start from /data.
  data: ""
  validation: ""
  dataRoot: ""
  model: ""
  epochs: null
  wait: 30m
  # What may leave the site.
  shareSamples: false
  shareModels: false
  shareable: ""
  # What the site insists on.
  coordinatorKey: ""
  maxRounds: null
  maxSamples: null
  maxEpsilon: null
  requireEpsilon: null
  maxTotalEpsilon: null
  requireSecureAggregation: false
  withholdScores: false
  withholdActivity: false
  # The file's text, as in --set-file client.peers=peers.txt
  peers: ""

# Holds all that must last, at /volume. `helm uninstall` keeps it.
volume:
  size: 20Gi
  # Null is the cluster's default. Choose a disk, and not a network file system.
  storageClass: null
  accessMode: ReadWriteOnce
  # A PersistentVolumeClaim to use in place of a new one.
  existingClaim: ""

# A PersistentVolumeClaim with your images and modules. It is mounted read-only at /data.
dataClaim: ""
# A Secret that has an HTTP proxy's URL under the key `url`.
proxySecret: ""

# Asks for one NVIDIA GPU, and makes a missing one an error.
gpu: false
resources:
  requests: { cpu: "1", memory: 2Gi }

user: 1000
group: 1000
# Further groups, if the data's files need one.
supplementalGroups: []

# Further words for `fedgant serve` or `fedgant join`.
extraArgs: []

# These are passed on to the pod.
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""
priorityClassName: ""
podLabels: {}
podAnnotations: {}
