# Copies of the server under Ray Serve, which restarts, scales and drains them. See docs/deployment.md.
#   serve run launch/ray-serve.yaml
http_options:
  host: 127.0.0.1 # Serve's own default is every interface. Set MANYLORA_API_KEY on the nodes before you choose 0.0.0.0
  port: 8000
  keep_alive_timeout_s: 75 # longer than clients keep their connections
applications:
  - name: manylora
    import_path: manylora.cli.ray_serve:build
    args: # the flags of `manylora serve`
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      served_model_name: smol
      adapters: /srv/adapters # an absolute path that every node sees, or a URL such as s3://bucket/adapters
      tp: 1
      pp: 1
    deployments:
      - name: Copy # a whole engine with its front end
        autoscaling_config: # or, for a fixed number, num_replicas
          min_replicas: 1
          max_replicas: 2
          target_ongoing_requests: 128 # half of max_batch_size
          upscale_delay_s: 30
          downscale_delay_s: 600
      - name: Ingress # reads which adapter a request is for, and passes the answer on
        num_replicas: 1
