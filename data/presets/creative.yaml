# text-generation-webui: cut the tail first, then flatten what is left.
temperature: 1.5
temperature_last: true
min_p: 0.1
