# For nodes that have only Ray, and can reach a package index. Each node installs manylora's dependencies once.
#   ray job submit --runtime-env launch/ray-job-pip.yaml -- python -m manylora ...
# A relative path lies in Ray's copy of this folder. Give absolute ones for outputs, and for adapters that will change.
working_dir: .
excludes: [/benchmarks, /docs, /tests]
env_vars:
  PYTHONUNBUFFERED: "1" # so that `ray job logs` keeps up
pip: ["${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"]
config:
  setup_timeout_seconds: 3600 # torch is several gigabytes
