"""Write data/logs/chat-service.jsonl: a made-up day of a chat service, in Mooncake's format.

Conversations start under one of a few system prompts, some far more popular than others, and
come back for another turn after a pause of any length.
"""

import json
from itertools import count

import numpy as np

from workbench.atomic import write_text
from workbench.bundled import bundled_folder
from workbench.files.logs import MOONCAKE_BLOCK

CONVERSATIONS = 200


def requests() -> list[dict]:
    random = np.random.default_rng(0)
    fresh = count()
    systems = [[next(fresh) for _ in range(blocks)] for blocks in (2, 1, 4, 3, 6)]
    log = []
    for start in np.cumsum(random.exponential(20_000, CONVERSATIONS)):
        blocks = list(systems[random.choice(5, p=[0.5, 0.25, 0.12, 0.08, 0.05])])
        length, clock = len(blocks) * MOONCAKE_BLOCK, start
        for _ in range(random.geometric(0.3)):
            length += int(random.lognormal(5.5, 1)) + 1
            full, rest = divmod(length, MOONCAKE_BLOCK)
            blocks += [next(fresh) for _ in range(full - len(blocks))]
            reply = int(random.lognormal(5.5, 0.6))
            hashes = blocks + [next(fresh)] * bool(rest)
            log.append(
                {
                    "timestamp": int(clock),
                    "input_length": length,
                    "output_length": reply,
                    "hash_ids": hashes,
                }
            )
            length += reply
            clock += random.lognormal(11, 1.2)
    return sorted(log, key=lambda request: request["timestamp"])


if __name__ == "__main__":
    lines = "".join(json.dumps(request) + "\n" for request in requests())
    write_text(bundled_folder("data") / "logs" / "chat-service.jsonl", lines)
