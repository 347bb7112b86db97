name: perplexity
draws: 4  # noise draws for each sequence
limit: null  # sequences; null is all
with_latents: true  # also ppl_paper and nll_joint_bound, which load the encoder
p_r: 1.0  # for ppl_paper
t_min: 0.001  # for nll_joint_bound
