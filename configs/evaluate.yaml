defaults:
  - _self_
  - task: perplexity
  - data: null

checkpoint: null  # a run folder, a .ckpt file, or a list of them; without `data`, each is scored on its own held-out text
weights: auto  # ema, raw, or auto (ema if there is one)
encoder:
  name: null  # where the checkpoint's encoder is now, if it has moved
seed: 0
batch_size: 32  # changes no figure, beyond rounding
device: auto
precision: auto  # auto (bf16-mixed where the GPU has it), bf16-mixed or 32-true
output_dir: null  # null is outputs/<task>-<hash of the settings>
cache_dir: null  # null is $CCDD_CACHE, or ~/.cache/ccdd
