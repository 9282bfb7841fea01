apiVersion: v2
name: fedgant
description: A fedgant coordinator, or one site's client
version: 0.1.0
# The client's Job needs podFailurePolicy.
kubeVersion: ">=1.26.0-0"
