"""Record the trace in data/traces/. Run from the repository's root."""

import workbench as wb

model = wb.load("HuggingFaceTB/SmolLM2-135M-Instruct")
sampler = wb.Sampler(temperature=0.8, top_k=40, top_p=0.9, repeat_penalty=1.1)
# A step's logits are 0.2 MB, so the file grows quickly with max_tokens.
trace = wb.generate(model, "Why is the sky blue?", sampler, max_tokens=26, seed=0)
trace.save("data/traces/sky.safetensors")
print(trace)
