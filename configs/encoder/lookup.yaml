# A fixed random vector for each token. It needs no download.
name: null
