#!/bin/bash
# A ReplayHub server as a SLURM job that outlives its time limit, preemption and node failures.
#
#   export REPLAYHUB_TOKEN=your-secret
#   sbatch examples/slurm_server.sh /shared/run [flags of replayhub serve]
#
# Clients find it, on whichever node it runs, at the url file:/shared/run/url.
#
#SBATCH --job-name=replayhub
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGUSR1 comes to this shell 5 minutes before the time limit. Allow more if saving takes longer.
#SBATCH --signal=B:USR1@300

run=${1:?give a folder that every node can read and write}
shift

replayhub serve --host "${REPLAYHUB_HOST:-0.0.0.0}" --port 0 \
    --data-dir "$run/data" --url-file "$run/url" "$@" &
server=$!

# SLURM requeues a preempted job by itself, but not one that runs out of time.
out_of_time=
trap 'out_of_time=yes; kill -TERM $server' USR1
trap 'out_of_time=; kill -TERM $server' TERM

# A signal ends `wait` early, and the job must last until the server has saved.
while kill -0 $server 2>/dev/null; do wait $server; done
wait $server
status=$?

if [ "$out_of_time" ]; then
    scontrol requeue "$SLURM_JOB_ID" || exit
fi
exit $status
