name: FacebookAI/roberta-base
projection: pca
