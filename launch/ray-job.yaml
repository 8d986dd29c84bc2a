# For nodes that have manylora's dependencies. Ray sends manylora itself with the job. See docs/ray.md.
#   ray job submit --runtime-env launch/ray-job.yaml -- python -m manylora ...
# A relative path lies in Ray's copy of this folder. Give absolute ones for outputs, and for adapters that will change.
working_dir: .
excludes: [/benchmarks, /docs, /tests]
env_vars:
  PYTHONUNBUFFERED: "1" # so that `ray job logs` keeps up
