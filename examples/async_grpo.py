"""Asynchronous GRPO: a tiny transformer learns to reverse a number of 1 to 5 digits.

    python examples/async_grpo.py
    python examples/async_grpo.py --kill-at 50 --log prompts.log

Rollout workers answer each prompt 8 times, a reward worker scores the answers, and two trainer
ranks learn from them. They meet in one queue on a private server. With --kill-at, a rank is killed
in the middle of that step, and both start again from the last checkpoint.

The run ends when the prompts do. It exits with status 1 unless every prompt was trained on exactly
once or dropped with a reason, and the mean reward of the last answers is at least 0.8.
"""

import argparse
import asyncio
import collections
import itertools
import math
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import replayhub
from replayhub import Field

QUEUE = "rollouts"
POLICY = "policy"

DIGITS = 5  # the most in a prompt
END = 10  # the token that ends an answer, and pads a prompt on the left
WIDTH = 48

WORKERS = 2
PROMPTS_AT_ONCE = 8  # for each rollout worker
GROUP_SIZE = 8  # answers to each prompt

RANKS = 2
GROUPS_PER_STEP = 16
MAX_TOKENS = 400  # in one forward pass of a rank
CHECKPOINT_EVERY = 4  # steps
MAX_LAG = 4  # steps by which an answer's weights may be behind the trainer's
LEARNING_RATE = 2e-3
CLIP = (0.8, 1.28)
ENTROPY_BONUS = 0.2

# A step's groups stay in the queue until a checkpoint holds the step. Beside those, there must be
# room for the groups that the workers are writing. More room would only let answers grow stale.
CAPACITY = (CHECKPOINT_EVERY * GROUPS_PER_STEP + WORKERS * PROMPTS_AT_ONCE) * GROUP_SIZE
SCHEMA = {
    "prompt_id": Field("int64"),
    "version": Field("int64"),  # how many steps the weights had been trained for
    "tokens": Field("int64", (None,)),  # the prompt, then the answer
    "logprobs": Field("float32", (None,)),  # of the answer's tokens
    "reward": Field("float32", late=True),
}

PASS_REWARD = 0.8
REPORT_EVERY = 2560  # answers


# The task and the model.


def make_prompts(count: int, seed: int) -> torch.Tensor:
    rng = np.random.default_rng(seed)
    prompts = rng.integers(10, size=(count, DIGITS))
    prompts[np.arange(DIGITS) < rng.integers(DIGITS, size=(count, 1))] = END
    return torch.from_numpy(prompts)


def score(tokens: list[int]) -> float:
    """The fraction of places in which the answer matches the reversed prompt."""
    prompt, answer = tokens[:DIGITS], tokens[DIGITS:]
    right = [token for token in reversed(prompt) if token != END] + [END]
    return sum(a == b for a, b in zip(answer, right, strict=False)) / max(len(answer), len(right))


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(END + 1, WIDTH)
        self.positions = nn.Embedding(2 * DIGITS, WIDTH)
        self.layer = nn.TransformerEncoderLayer(
            WIDTH, nhead=4, dim_feedforward=2 * WIDTH, dropout=0, batch_first=True, norm_first=True
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, END + 1))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The log-probabilities of the next token, from the prompt's last position on."""
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.layer(self.tokens(tokens) + self.positions.weight[:length], mask)
        return torch.log_softmax(self.head(hidden[:, DIGITS - 1 :]), dim=-1)


@torch.no_grad()
def generate(
    policy: Policy, prompt_ids: torch.Tensor, tokens: torch.Tensor
) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the answers as they end, the shortest first, as an inference server would."""
    logprobs = torch.empty(len(tokens), 0)
    while len(tokens):
        choices = policy(tokens)[:, -1]
        token = torch.multinomial(choices.exp(), 1)
        tokens = torch.cat([tokens, token], dim=1)
        logprobs = torch.cat([logprobs, choices.gather(1, token)], dim=1)
        done = (token[:, 0] == END) | (tokens.shape[1] > 2 * DIGITS)
        if done.any():
            yield {
                "prompt_id": prompt_ids[done],
                "tokens": tokens[done],
                "logprobs": logprobs[done],
            }
        prompt_ids, tokens, logprobs = prompt_ids[~done], tokens[~done], logprobs[~done]


# The workers, which are tasks of the main process.


async def rollout_worker(
    client: replayhub.AsyncClient, prompts: torch.Tensor, work: Iterator[torch.Tensor]
) -> None:
    """Answer the prompts whose ids `work` gives, each with the newest weights."""
    queue = await client.buffer(QUEUE)
    policy = Policy()
    newest = await client.fetch(POLICY)
    for prompt_ids in work:
        newest = await client.fetch(POLICY, newer_than=newest.version, timeout=0) or newest
        policy.load_state_dict(newest.value["weights"])
        repeated = prompt_ids.repeat_interleave(GROUP_SIZE)
        # A group arrives in pieces, among those of other groups. The server puts it together.
        for answers in generate(policy, repeated, prompts[repeated]):
            answers["version"] = torch.full_like(answers["prompt_id"], newest.value["version"])
            await queue.extend(answers, timeout=math.inf)


async def reward_worker(client: replayhub.AsyncClient, rewards: list[float]) -> None:
    """Score the answers that have no reward yet, until cancelled. Append to `rewards` too."""
    queue = await client.buffer(QUEUE)
    while True:
        async with queue.take(
            256, missing="reward", partial=True, fields=["tokens"], timeout=math.inf
        ) as batch:
            scores = [score(tokens.tolist()) for tokens in batch["tokens"]]
            rewards += scores
            await queue.update(batch.ids, {"reward": scores})
        if len(rewards) % REPORT_EVERY < len(scores):
            mean = np.mean(rewards[-REPORT_EVERY:])
            print(f"{len(rewards):6} answers  mean reward {mean:.2f}", flush=True)


# The trainer, with one process for each rank.


def train(rank: int, client: replayhub.Client, folder: Path, args: argparse.Namespace) -> None:
    """Learn from the checkpoint in `folder` on, until too few groups are left for a step."""
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=LEARNING_RATE)
    queue = client.buffer(QUEUE)

    # The ranks meet through a file and talk over loopback, so no port is open to the network.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    meeting = (folder / "ranks").as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)

    # For each step, the prompt id of every answer that went into the weights. It is part of the
    # checkpoint, so it goes back exactly as far as the weights do.
    history: list[list[int]] = []
    checkpoint = folder / "checkpoint.pt"

    def save() -> None:
        state = {"policy": policy.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"history": history}, folder / "partial.pt")
        (folder / "partial.pt").replace(checkpoint)
        if history:
            queue.commit_step(len(history) - 1)

    if checkpoint.exists():
        state = torch.load(checkpoint)
        policy.load_state_dict(state["policy"])
        optimizer.load_state_dict(state["optimizer"])
        history += state["history"]
    if history:
        # The last run may have died between its checkpoint and its commit.
        queue.commit_step(len(history) - 1)
    if rank == 0:
        print(f"the trainer starts at step {len(history)}", flush=True)

    for step in itertools.count(len(history)):
        if rank == 0:
            client.publish(POLICY, {"weights": policy.state_dict(), "version": step})
        queue.configure(min_version=step - MAX_LAG)
        share = next_share(queue, step, rank, args.prompts)
        if share is None:
            break
        history.append(learn(policy, optimizer, share, die=(rank, step) == (1, args.kill_at)))
        if rank == 0 and len(history) % CHECKPOINT_EVERY == 0:
            save()
    if rank == 0:
        save()
    dist.destroy_process_group()


def next_share(
    queue: replayhub.Buffer, step: int, rank: int, prompts: int
) -> replayhub.Batch | None:
    """Wait for this rank's groups of a step. Every rank gets None if the step can never fill."""
    last_try = False
    while True:
        try:
            return queue.take_step(
                step,
                GROUPS_PER_STEP,
                rank=rank,
                world_size=RANKS,
                balance="tokens",
                max_tokens=MAX_TOKENS,
                timeout=0 if last_try else 1,
            )
        except replayhub.WaitTimeoutError:
            if last_try:
                return None
        # The last reward may have come since that timeout, and filled the step.
        info = queue.info()
        last_try = info.inserted == prompts * GROUP_SIZE and not info.missing["reward"]


def learn(
    policy: Policy, optimizer: torch.optim.Optimizer, share: replayhub.Batch, die: bool
) -> list[int]:
    """Take one step together with the other ranks. Returns the prompt ids of all their rows."""
    rewards = torch.from_numpy(share["reward"]).view(-1, GROUP_SIZE)
    # drop_if_equal has removed the groups whose deviation is 0.
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)

    optimizer.zero_grad()
    prompt_ids = []
    for rows in share.parts:
        part = share.select(rows).torch()
        loss = summed_loss(policy, part, advantages.view(-1, 1)[rows])
        # Dividing by the tokens of all ranks weighs each token alike, however the step is cut.
        (loss / share.total_tokens).backward()
        prompt_ids += part["prompt_id"].tolist()
        if die:
            os.kill(os.getpid(), signal.SIGKILL)

    gradients: list[Any] = [parameter.grad for parameter in policy.parameters()]
    total = nn.utils.parameters_to_vector(gradients)
    try:
        dist.all_reduce(total)
    except RuntimeError:
        sys.exit(f"rank {dist.get_rank()} has lost its connection to the other ranks")
    nn.utils.vector_to_parameters(total, gradients)
    optimizer.step()

    of_each_rank: list[Any] = [None] * RANKS
    dist.all_gather_object(of_each_rank, prompt_ids)
    return list(itertools.chain(*of_each_rank))


def summed_loss(policy: Policy, part: replayhub.Batch, advantages: torch.Tensor) -> torch.Tensor:
    """GRPO's clipped loss. The ratio allows for answers that older weights wrote."""
    tokens, _ = part.padded("tokens", value=END)
    old_logprobs, mask = part.padded("logprobs")
    choices = policy(tokens[:, :-1])
    ratio = (choices.gather(2, tokens[:, DIGITS:, None])[..., 0] - old_logprobs).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(*CLIP) * advantages)
    entropy = -(choices.exp() * choices).sum(-1)
    loss: torch.Tensor = -(gain + ENTROPY_BONUS * entropy)[mask].sum()
    return loss


# Running it all, and checking the outcome.


async def run_ranks(client: replayhub.Client, folder: Path, args: argparse.Namespace) -> list[int]:
    """Run the ranks until all have finished or one has failed. Returns their exit codes."""
    (folder / "ranks").unlink(missing_ok=True)
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=train, args=(n, client, folder, args)) for n in range(RANKS)]
    # Children inherit this, which leaves Ctrl-C to the parent alone.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    for rank in ranks:
        rank.start()
    signal.signal(signal.SIGINT, handler)
    try:
        while True:
            codes = [rank.exitcode for rank in ranks]
            if any(codes) or None not in codes:
                return [code for code in codes if code is not None]
            await asyncio.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


async def run(client: replayhub.Client, folder: Path, args: argparse.Namespace) -> list[float]:
    """Run the workers and the trainer to the end. Returns the rewards, in the order of scoring."""
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    prompts = make_prompts(args.prompts, args.seed)
    work = iter(torch.split(torch.arange(args.prompts), PROMPTS_AT_ONCE))
    rewards: list[float] = []

    async with replayhub.AsyncClient(client.url) as workers, asyncio.TaskGroup() as tasks:
        for _ in range(WORKERS):
            tasks.create_task(rollout_worker(workers, prompts, work))
        scoring = tasks.create_task(reward_worker(workers, rewards))

        # The workers carry on while the trainer is down.
        codes = await run_ranks(client, folder, args)
        if args.kill_at is not None and -signal.SIGKILL in codes:
            print(f"rank 1 was killed in step {args.kill_at}", flush=True)
            args.kill_at = None
            codes = await run_ranks(client, folder, args)
        if any(codes):
            raise ChildProcessError(f"the trainer failed, with the exit codes {codes}")
        scoring.cancel()
    return rewards


def outcomes(history: list[list[int]], drops: list[replayhub.Drop], prompts: int) -> list[str]:
    """What became of each prompt. Exits unless it was trained on once and whole, or dropped."""
    events = collections.defaultdict(list)
    for step, prompt_ids in enumerate(history):
        for prompt_id, answers in collections.Counter(prompt_ids).items():
            if answers != GROUP_SIZE:
                sys.exit(f"error: step {step} had {answers} answers to prompt {prompt_id}")
            events[prompt_id].append(f"trained in step {step}")
    for drop in drops:
        events[int(drop.key)].append(f"dropped as {drop.reason}")
    for prompt_id in range(prompts):
        if len(events[prompt_id]) != 1:
            sys.exit(f"error: prompt {prompt_id} was {' and '.join(events[prompt_id]) or 'lost'}")
    return [events[prompt_id][0] for prompt_id in range(prompts)]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--prompts", type=int, default=4000, help="how many to answer (default: 4000)")
    add("--kill-at", type=int, metavar="STEP", help="kill a rank in the middle of this step")
    add("--log", type=Path, metavar="FILE", help="write what became of each prompt to this file")
    add("--seed", type=int, default=0, help="(default: 0)")
    args = parser.parse_args()
    # The drops are read once, at the end, and the server keeps the last 65,536.
    if not 1 <= args.prompts <= 65_536:
        parser.error(f"--prompts is {args.prompts}, but must be from 1 to 65536")
    if args.seed < 0:
        parser.error(f"--seed is {args.seed}, but must be at least 0")
    return args


def main() -> None:
    args = parse_args()
    print("starting a private server", flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        replayhub.local(data_dir=Path(folder, "server")) as client,
    ):
        queue = client.create_buffer(
            QUEUE,
            kind="queue",
            capacity=CAPACITY,
            durability="journal",
            schema=SCHEMA,
            group_by="prompt_id",
            group_size=GROUP_SIZE,
            drop_if_equal="reward",
        )
        rewards = asyncio.run(run(client, Path(folder), args))
        history = torch.load(Path(folder, "checkpoint.pt"))["history"]
        # Fewer groups are left than a step takes, and no step will come for them.
        queue.configure(min_version=len(history) + 1)
        log = outcomes(history, queue.dropped(), args.prompts)

    if args.log:
        args.log.write_text("".join(f"prompt {n} {outcome}\n" for n, outcome in enumerate(log)))
    counts = collections.Counter(outcome.partition(" in step")[0] for outcome in log)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"{len(history)} steps; each of {args.prompts} prompts exactly once: {summary}")
    first, last = np.mean(rewards[:REPORT_EVERY]), np.mean(rewards[-REPORT_EVERY:])
    print(f"mean reward: {first:.2f} at first, {last:.2f} at the end", flush=True)
    if args.kill_at is not None:
        sys.exit(f"error: no rank was killed, because the run had no step {args.kill_at}")
    if last < PASS_REWARD:
        sys.exit(f"that is under the pass mark of {PASS_REWARD}")


if __name__ == "__main__":
    # `kill` and `docker stop` then count as Ctrl-C, on which asyncio cancels the tasks.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        main()
    except* KeyboardInterrupt:
        sys.exit(130)
    except* (replayhub.ReplayHubError, ChildProcessError) as errors:
        sys.exit(f"error: {errors.exceptions[0]}")
