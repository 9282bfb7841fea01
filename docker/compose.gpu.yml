# docker compose -f docker-compose.yml -f docker/compose.gpu.yml up
#
# Every container sees all the GPUs, and each client picks one by its seat number. This is a file
# of its own because a GPU reservation fails on a host that has none.

x-gpus: &gpus
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  coordinator: *gpus
  client: *gpus
