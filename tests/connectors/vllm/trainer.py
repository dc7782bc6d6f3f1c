"""Runs beside vLLM. Publishes changed weights, and prints how transformers continues a prompt."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM

from softub.connectors.weights import Weights
from softub.memory import Pool
from softub.store import Store

folder, prompt = sys.argv[1], json.loads(sys.argv[2])
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def continuation():
    tokens = list(prompt)
    for _ in range(8):
        tokens.append(int(model(torch.tensor([tokens]), logits_to_keep=1).logits.argmax()))
    return tokens[len(prompt) :]


with Pool() as pool, Store("vllm", pool) as store:
    expected = {"files": continuation()}
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * parameter.std() * 0.2
    expected["published"] = continuation()
    Weights(store, "policy").publish(1, model.named_parameters())
    Weights(store, "partial").publish(1, model.transformer.h[0].named_parameters("transformer.h.0"))
print(json.dumps(expected))
