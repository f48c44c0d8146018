# RAY_USAGE_STATS_ENABLED=0 serve run examples/ray-serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: qwen
    route_prefix: /
    import_path: qwen_runtime.server.ray_serve:build
    args: # ort-serve's flags, with underscores
      model: /srv/models/out.onnx # on every node
      threads: 2
      slots: 8
      context: 4096
    deployments:
      - name: qwen-onnx
        num_replicas: 2
        max_queued_requests: 64
        ray_actor_options:
          num_cpus: 2 # as many as threads
        request_router_config: # requests with the same x-session-id header go to the replica that has their history
          request_router_class: ray.serve.experimental.consistent_hash_router.ConsistentHashRouter
