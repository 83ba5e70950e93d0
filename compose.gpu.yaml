# Gives the daemon a GPU: docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  sprompts:
    environment:
      # `auto` would fall back to the CPU if the driver were missing.
      SPROMPTS_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
