# bash reads this before a script. One that sets PYTHONPATH would otherwise start a Python that scalelab is not in.
_scalelab_boot=${BASH_SOURCE[0]%/*}
_scalelab_lead() {
  case ":${PYTHONPATH-}:" in
    *":$_scalelab_boot:"*) ;;
    *) export PYTHONPATH="$_scalelab_boot${PYTHONPATH:+:$PYTHONPATH}" ;;
  esac
}
for _scalelab_name in python python3 torchrun accelerate deepspeed; do  # for PYTHONPATH=src python train.py
  if type -P $_scalelab_name >/dev/null; then
    eval "$_scalelab_name() { _scalelab_lead; command $_scalelab_name \"\$@\"; }"
  fi
done
if [ -n "${SCALELAB_OWN_BASH_ENV-}" ]; then . "$SCALELAB_OWN_BASH_ENV"; fi
set -T
trap '_scalelab_lead "$_"' DEBUG
