name: icl
experiments: [shots, abstract, flip, position, direction]
limit: 1000  # questions in each condition; null is all
shots: [1, 2, 4, 8, 16, 32]  # for shots and abstract
examples: 100  # in a whole prompt of flip, position and direction
points: 10  # evenly spaced shot counts, or switch points, in those three
seeds: 5  # for each shape of position
fit: false  # use fewer examples where they do not fit the window, instead of stopping
datasets: null  # for shots: ag_news, sst2, rotten_tomatoes, mrpc, rte, qnli, wnli, words or own; null is the seven, or own
binary: null  # for flip and direction; null is rotten_tomatoes, or own
folder: null  # local copies, a folder for each data set; null is the hub
file: null  # your own labelled rows
text_columns: text  # one, or a list
label_column: label
labels: null  # other names for your labels, in their alphabetical order
encoding: utf-8  # of the file; these four mean what they do for data=text
delimiter: null
quotes: null
header: true
