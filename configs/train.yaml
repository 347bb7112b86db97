defaults:
  - _self_
  - model: mdit
  - size: nano
  - optimizer: muon
  - encoder: lookup
  - schedule: paper
  - data: stories
  - logger: csv
  - objective: null
  - sampler: null
  - experiment: null

seq_len: 64
block_length: null  # block diffusion: tokens that are denoised together, given those before them; null is the whole row
batch_size: 32  # sequences in one optimizer step, over all devices
micro_batch_size: null  # the most sequences in one pass on one device; null is the device's whole share
max_steps: 1000  # this and every interval count optimizer steps; null is as many as `budget` buys
budget: null  # arithmetic, in ordinary steps; a step of jumps, rollouts or loops costs more
seed: 1
output_dir: null  # null is runs/<model>-<size>-<data>-<hash of the command>. A run resumes with its own settings
checkpoint: null  # a model to fine-tune: one of ours, or a transformers model by its hub id or folder
dry_run: false  # print the costs in time, memory and disk, without preparing or training
estimate_for: null  # with dry_run: a GPU such as H100, in place of this machine's device
allow_changes: false  # resume although the optimizer, the loss or the text has changed
by_model: {}  # for an experiment: names of models, each with a list of options that only they get
cache_dir: null  # for tokens and latents; null is $CCDD_CACHE, or ~/.cache/ccdd
workers: null  # threads that tokenize; null is one for each core
plugins: []  # modules to import first, which register parts of your own
callbacks: {}  # Lightning callbacks of your own: +callbacks.NAME._target_=CLASS +callbacks.NAME.ARGUMENT=VALUE

log_every: 20
validate_every: 500
checkpoint_every: 500
milestone_every: null  # also keep checkpoints/step-N.ckpt at this interval

layers: modern  # or dit, the paper's, which learns less from each step

method:
  options: {}  # a plug-in method's own options

model:
  backbone: null  # a plug-in's network, in place of the model's own
  options: {}  # that network's own options
  dropout: 0.0
  learned_positions: false  # absolute positions beside the rotary ones; grids need them
  self_conditioning: false  # the network also sees its previous estimate of the latents
  memory: false  # a pass also reads the last one's final state; needs objective=rollout
  cross_rotary: true  # mmdit: rotary positions in cross-attention
  experts: 2  # moedit
  active_experts: 1
  loops: 3  # looped: runs of the blocks in training; `steps` sets them in sampling

lora:  # for a transformers model: freeze it, and train low-rank adapters
  rank: null  # null trains every weight
  alpha: null  # the adapters are scaled by alpha / rank; null is the rank
  targets: null  # names of linear layers, as in [q_proj,v_proj]; null is all but the vocabulary's

encoder:
  name: null  # any hub id or folder; null is the lookup table
  revision: null
  layer: -1  # 0 is the embedding, -1 the last layer
  dim: 32
  projection: pca  # truncate, pca or whiten
  cache: auto  # keep the latents on disk: true, false, or auto (when they fit and are read more than once)
  kind: null  # the name under which a plug-in registered its encoder; null follows from `name`
  options: {}  # for that encoder, as in +encoder.options.window=3

tokenizer:
  name: null  # a hub id, a folder, bpe or chars; null is the encoder's, and bpe for the lookup table
  revision: null
  vocab_size: 4096  # the most tokens that bpe fits on the training text

noise: mask  # on the tokens: mask, uniform or gidd
p_uniform: 0.2  # gidd: the largest share of random tokens
latent_path: vp  # vp or flow
latent_masking: zero  # hide a masked token's latent by zeroing it, or `reencode` the masked text
p_r: uniform  # how often it is hidden: a probability, or drawn for each sequence
p_drop: null  # sequences trained without their latent, for guidance and ppl_bound; null is 0.75, or 0.15 under jumps and rollout
p_prompt: 0.1  # sequences with a clean prefix or clean stretches, which prompts and templates need

schedule:  # the group sets lag and latent_scale
  name: lagged  # or a plug-in's
  options: {}  # that schedule's own options

loss:
  name: denoising  # jumps, rollout, loops, or a plug-in's objective
  options: {}  # that objective's own options
  token_weight: linear  # bound (m'/m), linear (2(1 - t)) or constant
  latent_weight: inverse_signal  # inverse_signal (1/(1 - t)), inverse_snr (t/(1 - t)) or constant; at most 10
  gamma_disc: 1.0
  gamma_cont: 1.0
  gamma_dropped: 0.0  # the latent is also predicted where it is dropped, with this weight
  gamma_balance: 0.01  # moedit: keeps the experts in use

optimizer:
  lr: null  # null is the size's rate for this optimizer
  _target_: null  # any torch optimizer, such as torch.optim.SGD; add its arguments, as in +optimizer.momentum=0.9
  betas: [0.9, 0.99]
  eps: 1.0e-9
  weight_decay: 0.02
  clip: 1.0  # the gradient's largest norm; 0 is off
  decay: wsd  # or constant; cosine goes to a tenth; wsd holds the rate for half the run, then lowers it linearly to 0
  max_skips: 10  # non-finite steps in a row that stop the run
  muon:
    momentum: 0.9
    lr_scale: 0.5  # the matrices' rate, as a share of optimizer.lr
ema: 0.9999  # the decay of the weights' moving average; null keeps none

reward: null  # post-trains `checkpoint`, as objective=rewards: critic, puzzle, answer, a plug-in's, or a list
rewards:
  weights: null  # one for each reward; null is 1
  group: 4  # samples for each prompt, which are judged against each other; batch_size counts samples
  kl: 0.0  # the pull towards the starting model
  ordinary: 0.0  # the weight of the checkpoint's own loss, on the same rows
  critic_lr: 1.0e-3
  critic_head_start: 40  # steps in which only the critic learns

validation:
  limit: 256  # sequences, a fixed random sample; null is all
  draws: 1  # noise draws for each
  seed: null  # of that noise, whatever the training seed; null is 0, or what a resumed run began with
  monitor: null  # picks best.ckpt: ppl_bound (the default), ppl_paper, nll_joint_bound, accuracy (the default on puzzles), or merit (under rewards)
  p_r: 1.0  # for ppl_paper
  t_min: 0.001  # for nll_joint_bound
  samples: 4  # drawn at each validation

sampler:  # stored as the checkpoint's defaults; `ccdd sample --help` explains them
  steps: 32
  guidance: 1.0
  solver: ddpm
  reveal: auto  # spread, or ancestral under uniform noise, leading latents and model=continuous
  time_grid: uniform
  start_time: 1.0
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  min_p: 0.0
  eos_penalty: 0.0
  block_size: 16
  remask_rate: 0.05
  corrections: 0
  threshold: 0.9
  entropy_bound: 0.1
  jumps: null
  noise_scale: 1.0
  reveal_options: {}

probe:  # hidden-state probing during training; `ccdd evaluate task=probe --help` explains the options
  every: null  # steps; null is off
  benchmark: null  # null is the run's own validation puzzles, or `file`
  file: null
  encoding: utf-8  # this and the next three say how `file` is read, as for data=text
  delimiter: null
  quotes: null
  header: true
  match: exact
  run_code: false
  limit: 256
  new_tokens: null
  capture: null
  regions: 1
  components: 64
  shuffles: 1

icl:  # in-context learning during training, with as many examples as fit; `task=icl --help` explains the options
  every: null  # steps; null is off
  experiments: [abstract, flip, position, direction]
  limit: 32
  shots: [8]
  examples: 32
  points: 4
  seeds: 1
  datasets: null
  binary: null  # null is your file, else Rotten Tomatoes in your folder, else the built-in words
  folder: null
  file: null
  encoding: utf-8  # this and the next three say how `file` is read, as for data=text
  delimiter: null
  quotes: null
  header: true
  text_columns: text
  label_column: label
  labels: null

trainer:  # Lightning's own arguments take a plus, as in +trainer.max_time=00:04:00:00
  accelerator: auto  # auto, cpu or cuda
  devices: auto  # on each node: a number, a list of GPUs, or auto (all GPUs, or one CPU process)
  num_nodes: 1
  strategy: auto  # auto (ddp on several devices), ddp, or fsdp (sharded)
  precision: auto  # auto (bf16-mixed where the GPU or CPU has it natively), bf16-mixed or 32-true
  compile: auto  # auto is on for GPUs that have bf16, and on a CPU with a C++ compiler if the run is long enough
  activation_checkpointing: false
  experts: auto  # moedit: split, grouped or dense; the same result, and task=speed tells which is fastest
  peak_tflops: null  # one device's peak rate, for MFU; null looks it up or measures it
  background_checkpoints: auto  # train on while a copy is written; auto is on for GPUs
