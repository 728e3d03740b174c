# The same as bert_v100.
defaults: [bert_v100]
