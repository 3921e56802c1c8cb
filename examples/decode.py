"""Answer prompts of different lengths with an unmodified language model, all in one batch.

    python examples/decode.py [PROMPT ...]

Greedy decoding is written for one prompt, as a `while_loop`. Each answer stops at its own end
token, and later steps run only for the answers that go on. The loop checks the answers.
"""

import argparse
import sys
import time

import torch
import transformers

import nestvmap

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of Peru?",
    "Say hello.",
    "Name a fruit that is yellow.",
    "I have a long train ride tomorrow and nothing to read. Suggest one classic novel.",
    "What is two plus two?",
    "In one sentence, why is the sky blue?",
    "Which planet is closest to the Sun?",
    "Translate 'good morning' into French.",
]


def decoder(model, end, most):
    """A function from one prompt's tokens to those of its answer."""

    def going(answer, unread, cache):
        return (answer != end).all() & (len(answer) < most)

    def step(answer, unread, cache):
        out = model(unread[None], past_key_values=cache, use_cache=True, logits_to_keep=1)
        token = out.logits[0].argmax(1)
        return torch.cat([answer, token]), token, out.past_key_values

    return lambda prompt: nestvmap.while_loop(going, step, (prompt[:0], prompt, None))[0]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a chat model's name or folder")
    parser.add_argument("--tokens", type=int, default=32, help="the most tokens in an answer")
    options = parser.parse_args()
    if options.tokens <= 0:
        parser.error("--tokens must be positive")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model).float()
    except OSError as error:
        sys.exit(f"Cannot load {options.model}. Check the network, or pass a folder.\n{error}")

    chats = [[{"role": "user", "content": prompt}] for prompt in options.prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = [torch.tensor(ids) for ids in tokenizer(texts, add_special_tokens=False).input_ids]
    decode = decoder(model, tokenizer.eos_token_id, options.tokens)

    start = time.perf_counter()
    answers = [answer.tolist() for answer in nestvmap.vmap(decode)(prompts)]
    middle = time.perf_counter()
    expected = [decode(prompt).tolist() for prompt in prompts]
    end = time.perf_counter()

    for prompt, answer in zip(options.prompts, answers):
        text = tokenizer.decode(answer, skip_special_tokens=True)
        print(f"> {prompt}\n{text} [{len(answer)} tokens]\n")
    if answers != expected:
        sys.exit("The answers differ from the loop. Rounding can decide a near tie of two tokens.")
    print(f"The loop gives the same. nestvmap: {middle - start:.1f} s, loop: {end - middle:.1f} s")


if __name__ == "__main__":
    main()
