#!/usr/bin/env bash
# Run an experiment of gpu_configs/experiments.txt on this node's GPUs:
#
#     bash scripts/gpu_train.sh EXPERIMENT --data_config data.json [more flags of train.py]
#
# On several nodes, run it on each with PADDLE_MASTER=<first node>:<port>. DRY_RUN=1 only prints the command.
# A job that fails is restarted from its newest checkpoint, up to MAX_RESTARTS times (3).
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
table=$root/gpu_configs/experiments.txt

fail() {
    echo "gpu_train.sh: $1" >&2
    exit 2
}

experiment=${1:-}
row=$(NAME=$experiment awk '!/^#/ && NF && $1 == ENVIRON["NAME"]' "$table")
[[ $row ]] || fail "the first argument must be one of:$(awk '!/^#/ && NF {printf "\n  %s", $1}' "$table")"
shift
read -r _ model train_config nodes cards dap bp merge steps <<<"$row"
[[ ${PADDLE_NNODES:-$nodes} == "$nodes" ]] || fail "$experiment needs $nodes nodes, but PADDLE_NNODES is $PADDLE_NNODES"

launcher=(-m paddle.distributed.launch --nproc_per_node $((cards / nodes)) --log_dir "log/$experiment")
if ((nodes > 1)); then
    [[ ${PADDLE_MASTER:-} ]] || fail "$experiment runs on $nodes nodes: set PADDLE_MASTER=<first node>:<port> on each"
    launcher+=(--nnodes "$nodes" --master "$PADDLE_MASTER")
else
    launcher+=(--host 127.0.0.1)
fi
((cards > 1)) || launcher=()

command=(
    "${PYTHON:-python3}" ${launcher[@]+"${launcher[@]}"} "$root/train.py"
    --device gpu --model_name "$model" --train_config "$root/gpu_configs/$train_config.json"
    --precision bf16 --amp_level O2 --dap_degree "$dap" --bp_degree "$bp"
    --batch_size 1 --gradient_merge_k_steps "$merge" --train_step "$steps" --seed 2022 --num_workers 6
    --log_step 20 --eval_step 1000 --save_step 1000
    --model_dir "debug_models/$experiment" --log_dir "debug_log/$experiment" --resume "$@"
)
if [[ ${DRY_RUN:-} ]]; then
    printf '%q ' "${command[@]}"
    echo
else
    export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
    exec "${PYTHON:-python3}" -m alphafold_paddle supervise --max_restarts "${MAX_RESTARTS:-3}" -- "${command[@]}"
fi
