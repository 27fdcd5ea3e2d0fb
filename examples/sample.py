"""Sample from the trained model as a serving engine would, then score the samples as a trainer would.

The sampler batches continuously, cuts prompts into chunks and verifies speculative drafts, all in one packed call a
step. The trainer's log-probabilities still equal the sampler's bit for bit.
"""

import argparse
import itertools
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import torch
from byte_model import ByteModel, default_device
from torch import Tensor

PROMPTS = [
    "The ",
    'A "for" statement is used to ',
    "If an exception occurs during execution of the ",
    "class ",
    "When a function is called, the arguments are evaluated from left to right, and the ",
    "Return ",
]


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then the sample
    prompt_length: int
    noise: Tensor  # [new tokens, 256] of Gumbel noise. With it fixed, no draft or batch can change the sample
    fed: int = 0  # tokens that the cache has committed
    accepted: int = 0  # drafts
    log_probs: list[Tensor] = field(default_factory=list)

    @property
    def wanted(self) -> int:
        return len(self.noise) - len(self.log_probs)

    def draft(self, limit: int) -> list[int]:
        """What followed the last two bytes when they last occurred."""
        found = bytes(self.tokens[:-1]).rfind(bytes(self.tokens[-2:]))
        return self.tokens[found + 2 :][: min(limit, self.wanted - 1)] if found >= 0 else []

    def choose(self, log_probs: Tensor, drafts: list[int], temperature: float) -> int:
        """Sample from each row for as long as the drafts prove right, and return how many did."""
        for kept, row in enumerate(log_probs):
            token = int((row + temperature * self.noise[len(self.log_probs)]).argmax())
            self.tokens.append(token)
            self.log_probs.append(row[token])
            if drafts[kept : kept + 1] != [token]:
                break
        self.accepted += kept
        return kept


@torch.no_grad()
def serve(model: ByteModel, requests: list[Request], slots: int, chunk: int, drafts: int, temperature: float) -> int:
    """Complete the requests, and return the number of steps."""
    cache = model.new_cache(slots, drafts)
    waiting, running = deque(requests), {}

    def tensor(values: object) -> Tensor:
        return torch.tensor(list(values), device=cache.device)

    steps = 0
    while waiting or running:
        for slot in range(slots):
            if slot not in running and waiting:
                running[slot] = waiting.popleft()
                cache.reset(tensor([slot]))

        sure = [x.tokens[x.fed : x.fed + chunk] for x in running.values()]
        guesses = [x.draft(drafts) if x.log_probs else [] for x in running.values()]
        pieces = [a + b for a, b in zip(sure, guesses, strict=True)]
        offsets = [0, *itertools.accumulate(map(len, pieces))]
        batch = {"cache": cache, "slots": tensor(running), "drafts": tensor(map(len, guesses))}
        log_probs = model(tensor(itertools.chain(*pieces))[None], cu_seqlens=tensor(offsets), **batch)[0].cpu()

        kept = []
        for request, fed, guessed, end in zip(running.values(), sure, guesses, offsets[1:], strict=True):
            prefilled = request.fed + len(fed) == len(request.tokens)
            kept.append(
                request.choose(log_probs[end - len(guessed) - 1 : end], guessed, temperature) if prefilled else 0
            )
            request.fed += len(fed) + kept[-1]
        cache.commit(batch["slots"], tensor(kept))
        running = {slot: request for slot, request in running.items() if request.wanted}
        steps += 1
    return steps


def score(model: ByteModel, requests: list[Request]) -> list[Tensor]:
    """The samples' log-probabilities from one training forward of a padded batch, ready for a backward."""
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(x.tokens) for x in requests], batch_first=True)
    tokens = tokens.to(model.head.weight.device)
    log_probs = model(tokens[:, :-1]).gather(2, tokens[:, 1:, None])[..., 0]
    return [row[x.prompt_length - 1 : len(x.tokens) - 1] for row, x in zip(log_probs, requests, strict=True)]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", type=Path, default=Path("byte-model.pt"), help="default: byte-model.pt")
    for name, default in {"tokens": 120, "slots": 4, "chunk": 24, "drafts": 4, "temperature": 0.6}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    parser.add_argument("--device", default=default_device())
    args = parser.parse_args(argv)
    if not args.model.is_file():
        parser.error(f"there is no {args.model}; train.py makes it")
    if min(args.tokens, args.slots, args.chunk, *map(len, args.prompts)) < 1:
        parser.error("--tokens, --slots, --chunk and the length of each prompt must be at least 1")

    saved = torch.load(args.model, map_location="cpu")
    model = ByteModel(*saved["sizes"]).to(args.device)
    model.load_state_dict(saved["weights"])
    torch.manual_seed(0)
    requests = [
        Request(list(prompt), len(prompt), -torch.empty(args.tokens, 256).exponential_().log())
        for prompt in map(str.encode, args.prompts)
    ]
    steps = serve(model, requests, args.slots, args.chunk, args.drafts, args.temperature)
    for request in requests:
        print(repr(bytes(request.tokens).decode(errors="replace")))

    sampled = torch.stack([x for request in requests for x in request.log_probs])
    scored = torch.cat(score(model, requests)).detach().cpu()
    equal = int(((sampled.view(torch.int32) == scored.view(torch.int32)) & scored.isfinite()).sum())
    print(f"\n{len(sampled)} tokens in {steps} steps, with {sum(x.accepted for x in requests)} drafts accepted.")
    print(f"{equal} of {len(sampled)} log-probabilities have the trainer's bits.")
    return int(equal != len(sampled))


if __name__ == "__main__":
    raise SystemExit(main())
