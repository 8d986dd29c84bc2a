# The Ray Serve application on Kubernetes, with one GPU for each copy. It has never run. See docs/deployment.md.
#   kubectl create secret generic manylora --from-literal=api-key=KEY
#   kubectl apply --filename launch/kuberay.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: manylora
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0 # for the Service manylora-serve-svc, which is reachable only inside the cluster
      port: 8000
      keep_alive_timeout_s: 75
    applications:
      - name: manylora
        import_path: manylora.cli.ray_serve:build
        args: # the flags of `manylora serve`
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          served_model_name: smol
          adapters: /srv/adapters
          tp: 1 # a worker's GPUs, below, should be tp x pp
          pp: 1
          start_timeout: 900 # a copy's ranks may have to wait for a new pod
        deployments:
          - name: Copy
            max_replicas_per_node: 1 # so that each copy brings a worker, with GPUs for its ranks
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 128
              upscale_delay_s: 30
              downscale_delay_s: 600
          - name: Ingress
            num_replicas: 2
  rayClusterConfig:
    rayVersion: "2.61.0" # as in the image
    enableInTreeAutoscaling: true
    authOptions:
      mode: token # for Ray's own ports
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # which keeps the copies off the head
      template:
        spec:
          containers:
            - name: ray-head
              image: &image manylora:latest # built from launch/Dockerfile, and pushed to your registry
              env: &env
                - name: MANYLORA_API_KEY
                  valueFrom:
                    secretKeyRef: {name: manylora, key: api-key}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  requests: {cpu: "6", memory: 32Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 32Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: adapters, mountPath: /srv/adapters, readOnly: true}
            volumes:
              - name: adapters # a claim that many nodes can read. With adapters at a URL, leave the volume out
                persistentVolumeClaim: {claimName: manylora-adapters, readOnly: true}
