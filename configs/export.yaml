checkpoint: null  # a run folder, a .ckpt file, or a model to import
weights: auto  # ema, raw, or auto (ema if there is one)
merge: true  # a model on a transformers base becomes a whole transformers folder; false keeps only its adapters
output_dir: null  # an empty or new folder; null is outputs/export-<hash of the settings>
plugins: []  # modules to import first, which register parts of your own
