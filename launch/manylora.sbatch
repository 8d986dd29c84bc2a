#!/usr/bin/env bash
# Runs a manylora command on a Ray cluster that spans the allocation. docs/slurm.md explains it.
#   sbatch -N2 launch/manylora.sbatch batch MODEL --pp 2 -i in.jsonl -o out.jsonl
# Slurm gives a node one CPU unless you ask for more with -c. On GPUs, ask for at least two a GPU, and one more.
# Options given to sbatch win over these:
#SBATCH --job-name=manylora
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
# shellcheck disable=SC2317 # shellcheck mistakes functions that only traps and srun call for dead code
set -euo pipefail

readonly RUN_AGAIN=75 # the status of a batch that was stopped part of the way through

say() { echo "manylora.sbatch: $*" >&2; }
fail() {
    say "$@"
    exit 1
}

# Prints Slurm's address for this node. Fails if the name resolves only to loopback, as a host's own name often does.
node_address() {
    local name
    name=$(scontrol --oneliner show node "$SLURMD_NODENAME" | sed -n 's/.* NodeAddr=\([^ ]*\).*/\1/p')
    getent ahostsv4 "$name" | awk '$1 !~ /^127\./ { print $1; found = 1; exit } END { exit !found }'
}

# Prints an unused port. It lies below the kernel's ephemeral range, so no outgoing connection can take it first.
free_port() {
    local port
    while port=$((20000 + RANDOM % 12000)) && grep -qs "$(printf ':%04X ' "$port")" /proc/net/tcp{,6}; do :; done
    echo "$port"
}

# Runs Ray on one node. The head prints its address. Every other node reads that address, joins, and prints it too.
# A node stops its own Ray when its standard input closes. `ray stop` would end this user's other jobs as well.
run_node() {
    local ray=$1 head=$2 address role
    if [[ $SLURMD_NODENAME == "$head" ]]; then
        role=(--head --port=0 --include-dashboard=false --no-monitor --disable-usage-stats)
        role+=("--ray-client-server-port=$(free_port)") # unused, but Ray cannot turn it off or take port 0
        if address=$(node_address); then role+=("--node-ip-address=$address"); fi
    else
        read -r address || return
        role=("--address=$address")
    fi
    folder=$(mktemp -d /tmp/manylora.XXXXXX) || return # not in TMPDIR, which may be too long for a socket's path
    # A Ray head queries the cloud providers' metadata addresses, unless its home folder has this file.
    echo '{}' >"$folder/ray_bootstrap_config.yaml"
    export PYTHONUSERBASE=${PYTHONUSERBASE:-${HOME:-}/.local} # packages from `pip install --user` stay in reach
    export RAY_USAGE_STATS_REPORT_URL=off # an invalid URL, or a head would report that statistics are disabled
    ulimit -Sl hard # Slurm passes on the login node's limit on locked memory, which is too low for NCCL over InfiniBand
    HOME=$folder RAY_TMPDIR=$folder "$ray" start --block "${role[@]}" --temp-dir="$folder" \
        --num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" --object-store-memory=$((256 << 20)) \
        --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 --include-log-monitor=false \
        </dev/null >"$folder/start.log" 2>&1 &
    started=$!
    trap 'trap "" TERM; kill "$started" 2>/dev/null; wait; rm -rf "$folder"' EXIT
    trap exit TERM
    until [[ -s $folder/ray_current_cluster ]]; do
        if ! kill -0 "$started" 2>/dev/null; then
            cat "$folder/start.log" >&2
            return 1
        fi
        sleep 0.2
    done
    printf '%s\n' "$(<"$folder/ray_current_cluster")"
    cat >/dev/null
}

start_ray() {
    # The token reaches the nodes in the environment, which other users cannot read.
    RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
    # Ranks need no prestarted workers. Slurm limits memory, and Ray's monitor would count other jobs' memory as ours.
    export RAY_enable_worker_prestart=0 RAY_prestart_worker_first_driver=0 RAY_memory_monitor_refresh_ms=0
    coproc nodes {
        exec srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --overlap \
            --cpu-bind=none --mpi=none --export=ALL --kill-on-bad-exit \
            bash -c "$(declare -f free_port node_address run_node)"'; run_node "$@"' bash "$ray" "$SLURMD_NODENAME"
    }
    srun=$! from_nodes=${nodes[0]} to_nodes=${nodes[1]}
    trap stop_ray EXIT
    read -r -u "$from_nodes" RAY_ADDRESS || fail "Ray did not start on $SLURMD_NODENAME"
    echo "$RAY_ADDRESS" >&"$to_nodes"
    for ((joined = 1; joined < SLURM_JOB_NUM_NODES; joined++)); do
        read -r -u "$from_nodes" || fail "only $joined of $SLURM_JOB_NUM_NODES nodes joined Ray at $RAY_ADDRESS"
    done
    export RAY_ADDRESS
    say "Ray runs on $SLURM_JOB_NODELIST, at $RAY_ADDRESS"
}

stop_ray() {
    trap - EXIT
    exec {to_nodes}>&-
    wait "$srun" || true
    if [[ -d $job_logs ]] && ! rmdir "$job_logs" 2>/dev/null; then say "the ranks' logs are in $job_logs"; fi
}

# Runs the command and sets `status`. If a signal arrived before the command began, stops the command at once.
run_command() {
    "$manylora" "$@" &
    command=$!
    if [[ $signal ]]; then kill "$command"; fi
    while kill -0 "$command" 2>/dev/null; do wait "$command" || true; done # a signal ends a wait early
    wait "$command" || status=$?
}

on_signal() {
    signal=$1
    if [[ $command ]]; then kill "$command" 2>/dev/null || true; fi
}

(($#)) || fail "expected a command, as in: sbatch -N2 manylora.sbatch batch MODEL --pp 2 -i in.jsonl -o out.jsonl"
[[ ${SLURMD_NODENAME:-} ]] || fail "this is not a Slurm job; submit it with sbatch"
manylora=$(command -v manylora) || fail "manylora is not on the PATH; activate its environment before sbatch"
ray=$(dirname "$(realpath "$manylora")")/ray # from the same environment, whichever other Ray is on the PATH
[[ -x $ray ]] || ray=$(command -v ray) || fail "ray is neither beside $manylora nor on the PATH"

# The ranks write their logs here, and not in a node's /tmp, which may be wiped with the job or be out of reach after it.
# The engine removes the logs unless a rank fails.
job_logs=$PWD/manylora-$SLURM_JOB_ID-logs
export MANYLORA_LOG_DIR=${MANYLORA_LOG_DIR:-$job_logs}

command='' signal='' status=0
trap 'on_signal warning' USR1
trap 'on_signal end' TERM
start_ray

if [[ $1 == serve ]]; then # these defaults come first, so that the user's own flags override them
    set -- serve --port 0 --url-file "manylora-$SLURM_JOB_ID.url" "${@:2}"
fi
run_command "$@"
stop_ray # before requeueing, which kills whatever still runs

if [[ $signal == warning ]] && ((status == RUN_AGAIN)); then
    say "requeueing, to go on from there"
    scontrol requeue "$SLURM_JOB_ID" || say "submit the same command again to go on"
fi
exit "$status"
