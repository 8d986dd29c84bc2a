# For nodes that have manylora's dependencies. Ray sends manylora itself with the job. See docs/ray.md.
#   ray job submit --runtime-env launch/ray-job.yaml -- python -m manylora ...
working_dir: .
excludes: [/benchmarks, /docs, /tests]
env_vars:
  PYTHONUNBUFFERED: "1" # so that `ray job logs` keeps up
