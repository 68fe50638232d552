# What do temperature and min-p do to a small model's answers?
#
#     workbench sweep data/sweeps/temperature.yaml
#
# Runs go to temperature.sweep in the working directory. Interrupt it, or add a value below, and
# the same command makes only the runs that are missing.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: ../prompts/questions.txt
grid:
  temperature: [0.7, 1.0, 1.5]
  min_p: [null, 0.1]
seeds: 2
max_tokens: 32
