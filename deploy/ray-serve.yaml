# serve run deploy/ray-serve.yaml        on this machine, until Ctrl-C
# serve deploy deploy/ray-serve.yaml     on a running cluster
# docs/scaling.md explains the values, and how to stop Ray's outside calls first.

proxy_location: EveryNode
http_options:
  host: 127.0.0.1 # 0.0.0.0 to serve other machines; set DARKSERVE_API_KEY first
  port: 8000

applications:
  - name: darkserve
    import_path: darkserve.ray_serve:app
    route_prefix: /
    runtime_env:
      env_vars: # any flag of `darkserve serve`, as its variable
        DARKSERVE_MODEL: codes # or a path that every node has
        DARKSERVE_DEVICE: cuda # CPU: cpu
        DARKSERVE_PRECISION: fp16 # CPU: fp32
        DARKSERVE_GPU_MEMORY: 3GB # Ray does not hold a replica to its share of the card
        DARKSERVE_REQUEST_MEMORY: 2GB
    deployments:
      - name: darkserve
        ray_actor_options:
          num_gpus: 0.25 # CPU: 0
          num_cpus: 2 # CPU: 1
        max_ongoing_requests: 64 # two full batches
        max_queued_requests: 256 # at each proxy; more get a 503
        health_check_period_s: 2 # how soon a dead replica is replaced
        autoscaling_config:
          min_replicas: 1
          max_replicas: 16
          target_ongoing_requests: 16
          upscale_delay_s: 10
          downscale_delay_s: 300
        logging_config:
          enable_access_log: false # darkserve writes its own
