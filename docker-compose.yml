# docker compose up            on an NVIDIA GPU
# docker compose up desktop    the same, where Docker has no runtime named nvidia, as with Docker Desktop and WSL2
# docker compose up cpu        with no GPU
# docker compose up cameras    the server on a GPU, with the cameras of cameras/site.toml; see docs/cameras.md
# MODEL names folders under models/, or catalogue models: MODEL="my-model yolov4-tiny" docker compose up

x-environment: &environment
  DARKSERVE_MODEL: ${MODEL:-codes}
  DARKSERVE_API_KEY: ${DARKSERVE_API_KEY:-}
  CUDNN_HALF: ${CUDNN_HALF:-0}

x-server: &server
  ports:
    - "127.0.0.1:${PORT:-8000}:8000"
  volumes:
    - ./models:/models:ro
    - cache:/cache
  working_dir: /models
  init: true
  restart: on-failure:3
  # An accepted request may take --upload-timeout and then --deadline to finish.
  stop_grace_period: 70s

x-gpu-server: &gpu-server
  <<: *server
  build:
    context: .
    target: gpu
  group_add: ["${GPU_GROUP:-video}"] # a Jetson also needs its group render, whose number varies
  environment:
    <<: *environment
    DARKSERVE_DEVICE: cuda # so that a missing GPU is an error, not a slow server

services:
  gpu:
    <<: *gpu-server
    runtime: nvidia

  desktop:
    <<: *gpu-server
    profiles: [desktop]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  cpu:
    <<: *server
    profiles: [cpu]
    build:
      context: .
      target: cpu
    environment:
      <<: *environment
      DARKSERVE_DEVICE: cpu

  cameras:
    <<: *gpu-server
    profiles: [cameras]
    runtime: nvidia
    command: serve --cameras /cameras/site.toml
    environment:
      <<: *environment
      DARKSERVE_DEVICE: cuda
      # Each variable that the file names, such as:
      GATE_PASSWORD:
      MQTT_PASSWORD:
    ports:
      - "127.0.0.1:${VIEW_PORT:-8080}:8000"
    volumes:
      - ./models:/models:ro
      - ./cameras:/cameras:ro # the folder, since a mounted file would not follow an editor that replaces it
      - cache:/cache
      - data:/data
    restart: unless-stopped
    logging: # it rotates
      driver: local

volumes:
  cache:
  data:
