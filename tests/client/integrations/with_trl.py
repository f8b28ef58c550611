"""Trains with the code of docs/trl.md, and checks what reaches TRL. Takes a server's url.

It has a process of its own, because importing TRL changes how logging and torch behave.
"""

import contextlib
import copy
import sys
import threading

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

import replayhub
from programs import ROOT, python_blocks

WORDS = ["<pad>", "<end>", "user", "assistant", *"abcdefghijklmnop"]
TEXTS = ["a", "b c", "d e f", "g h", "i", "j k l m"]
STEPS, ROWS = 3, 8


def make_tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<end>",
        chat_template="{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant",
    )


def make_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes, **tokens))


def words_of(prompt):
    text = prompt if isinstance(prompt, str) else f"user {prompt[0]['content']} assistant"
    return text.split()


@torch.no_grad()
def logprobs_under(model, prompt_ids, completion_ids):
    logits = model(torch.tensor([prompt_ids + completion_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion_ids)), completion_ids]


def train(client, prompts):
    recipe = {}
    exec("\n".join(python_blocks(ROOT / "docs/trl.md")), recipe)
    rollout_func, complete = recipe["remote_rollouts"](client), recipe["complete"]
    written, scored, weights = [], [], []
    first, others_done = threading.Lock(), threading.Event()

    def complete_the_first_prompt_last(model, tokenizer, prompt):
        if first.acquire(blocking=False):
            assert others_done.wait(60)
        completion = complete(model, tokenizer, prompt)
        written.append((prompt, completion["completion_ids"].tolist()))
        if len(written) == ROWS - 1:
            others_done.set()
        return completion

    def work(model):
        with contextlib.suppress(replayhub.BufferNotFoundError):
            recipe["work"](client, model, make_tokenizer())

    def checked_rollout_func(prompts, trainer):
        result = rollout_func(prompts, trainer)
        weights.append(copy.deepcopy(trainer.model.state_dict()))
        for prompt, prompt_ids, ids, logprobs in zip(prompts, *result.values(), strict=True):
            assert [WORDS[token] for token in prompt_ids] == words_of(prompt)
            # These match only if the worker had this prompt and the trainer's present weights.
            expected = logprobs_under(trainer.model, prompt_ids, ids)
            torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-4, rtol=0)
        return result

    def reward(prompts, completion_ids, **_):
        scored.extend(zip(prompts, completion_ids, strict=True))
        return [float(sum(ids)) for ids in completion_ids]

    recipe["complete"] = complete_the_first_prompt_last
    workers = [
        threading.Thread(target=work, args=[make_model().eval()], daemon=True) for _ in range(2)
    ]
    for worker in workers:
        worker.start()
    config = GRPOConfig(
        per_device_train_batch_size=ROWS,
        num_generations=4,
        max_steps=STEPS,
        learning_rate=0.01,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        make_model(),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=make_tokenizer(),
        rollout_func=checked_rollout_func,
    ).train()
    client.delete_buffer("prompts")
    for worker in workers:
        worker.join()
    client.delete_buffer("completions")

    assert len(scored) == STEPS * ROWS
    assert scored != written
    assert sorted(scored, key=repr) == sorted(written, key=repr)
    assert not torch.equal(weights[0]["lm_head.weight"], weights[1]["lm_head.weight"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with replayhub.Client(sys.argv[1]) as client:
        train(client, TEXTS)
        train(client, [[{"role": "user", "content": text}] for text in TEXTS])
