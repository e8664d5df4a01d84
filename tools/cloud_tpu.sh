#!/usr/bin/env bash
# Installs this checkout on every host of a Cloud TPU slice, and starts `ekd run` on all of them.
#
#   tools/cloud_tpu.sh TPU_NAME ZONE --config=base --workdir=gs://BUCKET/work --config.data.dir=gs://BUCKET/corpus ...
#
# The run continues after this script exits, and logs to ekd.log on each host; worker 0 has the progress. After a
# preemption, recreate the slice and run the script again.
set -euo pipefail
tpu=${1:?Specify the TPU name}
zone=${2:?Specify the zone}
shift 2
repository=$(dirname "$0")/..
python_version=$(< "$repository/.python-version")
wheel_directory=$(mktemp -d)
trap 'rm -r "$wheel_directory"' EXIT

run_on_all_hosts() { gcloud compute tpus tpu-vm "$1" "${@:2}" --zone="$zone" --worker=all; }

python3 -m pip wheel --quiet --no-deps --wheel-dir "$wheel_directory" "$repository"
wheel=$(basename "$wheel_directory"/*.whl)
run_on_all_hosts scp "$wheel_directory/$wheel" "$tpu:"
for argument in "$@"; do
  if [[ $argument == --config=*.py ]]; then
    run_on_all_hosts scp "${argument#--config=}" "$tpu:ekd-config.py"
    argument=--config=ekd-config.py
  fi
  arguments+=("$argument")
done

# The hosts' system Python may be too old, so uv installs the project's. TensorFlow prepares the datasets of data.tfds,
# and its release 2.22 cannot be imported with NumPy 2.6.
run_on_all_hosts ssh "$tpu" --command="python3 -m pip install --quiet --upgrade --target ekd-uv uv &&
  ekd-uv/bin/uv venv --quiet --allow-existing --python $python_version ekd-venv &&
  ekd-uv/bin/uv pip install --quiet --python ekd-venv --compile-bytecode --reinstall-package ensemble_kd_jax \
    './${wheel}[gcs,tfds,transfer]' 'jax[tpu]' tensorflow-cpu 'numpy<2.6'"
run_on_all_hosts ssh "$tpu" --command="nohup ekd-venv/bin/ekd run $(printf '%q ' "${arguments[@]}") \
  --config.pod.coordinator=auto >> ekd.log 2>&1 < /dev/null &"
echo "Started. Monitor it with: ekd status --workdir=gs://..."
